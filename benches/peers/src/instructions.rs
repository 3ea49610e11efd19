//! The instruction set that is chosen by default against the narrower ones.
//!
//! A process chooses once, so each runs in a child, which takes its orders as `peers.py` does.

use std::process::Command;

use paceline::InstructionSet;
use paceline::optim::{AdamW, MomentFormat, Optimizer, WeightFormat};

use crate::Result;
use crate::measure::{race, repeat};
use crate::model::Model;
use crate::optim::each_rule;
use crate::process::Process;
use crate::report::{Report, Target};
use crate::shapes::Shapes;

/// Set in a child.
pub const CHILD: &str = "PEERS_STEP_CHILD";

fn cases() -> Vec<(&'static str, Optimizer)> {
    let compact = |format| AdamW::new(1e-3).moment_format(format).into();
    let compact = [
        ("16-bit AdamW", compact(MomentFormat::Bits16)),
        ("8-bit AdamW", compact(MomentFormat::Bits8)),
    ];
    each_rule().into_iter().chain(compact).collect()
}

pub fn serve() -> Result {
    let mut model = None;
    for line in std::io::stdin().lines() {
        let seconds = match line?.split(' ').collect::<Vec<_>>()[..] {
            [case, _threads, len] => {
                let shapes = Shapes { name: "", lens: vec![len.parse()?] };
                model = Some(Model::new(
                    &shapes,
                    cases()[case.parse::<usize>()?].1,
                    WeightFormat::F32,
                )?);
                0.0
            }
            [count] => {
                let model = model.as_mut().ok_or("no work is set")?;
                repeat(|| model.step())(count.parse()?)
            }
            _ => return Err("an order has one word or three".into()),
        };
        println!("={seconds}");
    }
    Ok(())
}

pub fn narrower(report: &mut Report) -> Result {
    let widest = InstructionSet::active()?.to_string();
    let start = |set: &str| {
        Process::spawn(
            Command::new(std::env::current_exe()?).env(CHILD, "1").env("PACELINE_SIMD", set),
        )
    };
    let mut ours = start(&widest)?;
    for set in ["portable", "avx2", "avx512"].into_iter().take_while(|set| *set != widest) {
        let (mut theirs, mut worst) = (start(set)?, (String::new(), [0.0, 1.0]));
        for (case, (name, _)) in cases().into_iter().enumerate() {
            for (size, len) in [("4K", 1 << 12), ("256K", 1 << 18), ("16M", 1 << 24)] {
                [&mut ours, &mut theirs]
                    .into_iter()
                    .try_for_each(|it| it.set(&case.to_string(), 1, len))?;
                let times = race([&mut ours.turns(), &mut theirs.turns()]);
                if times[0] / times[1] > worst.1[0] / worst.1[1] {
                    worst = (format!("{name}, {size}"), times);
                }
            }
        }
        let (work, [ours, theirs]) =
            (format!("a step on {widest}, at its worst: {}", worst.0), worst.1);
        report.time(&work, ours, &format!("on {set}"), theirs, Target::Within(1.05));
    }
    Ok(())
}
