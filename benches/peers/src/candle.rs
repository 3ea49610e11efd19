//! The optimizer for candle against candle's own.
//!
//! candle's step makes a dozen temporary tensors a variable, so its time depends on whether the
//! allocator gives their pages back to the system. glibc's settings last for a whole process, so
//! each is measured in a child, and held to the target.

use std::process::{Command, Stdio};

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{Optimizer, VarBuilder, VarMap, linear};
use paceline_candle::{Replica, store_builder};

use crate::Result;
use crate::measure::{race, repeat};
use crate::report::{Report, Target};

const WIDTH: usize = 1024;
/// Set in the child, which starts its line of times with it.
const CHILD: &str = "PEERS_CANDLE_CHILD";
const NO_TRIMMING: [(&str, &str); 2] =
    [("MALLOC_TRIM_THRESHOLD_", "4000000000"), ("MALLOC_MMAP_MAX_", "0")];

/// Four linear layers, with the gradients of one backward pass.
fn model() -> Result<(VarMap, GradStore)> {
    let vars = VarMap::new();
    let builder = VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu);
    let mut values = Tensor::randn(0f32, 1.0, (8, WIDTH), &Device::Cpu)?;
    for layer in 0..4 {
        values = linear(WIDTH, WIDTH, builder.pp(layer))?.forward(&values)?.tanh()?;
    }
    Ok((vars, values.sqr()?.mean_all()?.backward()?))
}

fn stepper<O>() -> Result<impl FnMut(u64) -> f64>
where
    O: Optimizer<Config: Default>,
{
    let (vars, gradients) = model()?;
    let mut optimizer = O::new(vars.all_vars(), Default::default())?;
    Ok(repeat(move || optimizer.step(&gradients).unwrap()))
}

pub fn step(report: &mut Report) -> Result {
    if std::env::var_os(CHILD).is_some() {
        let [ours, theirs] =
            race([&mut stepper::<paceline_candle::AdamW>()?, &mut stepper::<candle_nn::AdamW>()?]);
        println!("{CHILD} {ours} {theirs}");
        return Ok(());
    }
    for (allocator, settings) in [("default allocator", &[][..]), ("no trimming", &NO_TRIMMING)] {
        let mut child = Command::new(std::env::current_exe()?);
        child.arg("candle").env(CHILD, "1").envs(settings.iter().copied());
        let output = String::from_utf8(child.stderr(Stdio::inherit()).output()?.stdout)?;
        let times =
            output.lines().find_map(|line| line.strip_prefix(CHILD)?.trim().split_once(' '));
        let (ours, theirs) = times.ok_or("the child process gave no times")?;
        let work = format!("AdamW step on a candle model, 4M, {allocator}");
        report.time(&work, ours.parse()?, "candle's AdamW", theirs.parse()?, Target::Ahead(4.0));
    }
    Ok(())
}

pub fn refresh(report: &mut Report) -> Result {
    let (vars, _) = model()?;
    let store = store_builder(&vars)?.build()?;
    let (mut replica, snapshot) = (Replica::new(&vars, &store)?, store.snapshot());
    let named = vars.data().lock().unwrap().clone();
    let set = || {
        for (name, var) in &named {
            let values = snapshot.get(name).unwrap();
            var.set(&Tensor::from_slice(values, var.shape(), &Device::Cpu).unwrap()).unwrap();
        }
    };
    let [ours, theirs] =
        race([&mut repeat(|| replica.refresh(&snapshot).unwrap()), &mut repeat(set)]);
    report.time("refresh of a candle replica, 4M", ours, "`Var::set`", theirs, Target::None);
    Ok(())
}
