//! The step of a whole model, with a global clip and the guard, against PyTorch and DeepSpeed.

use paceline::Threads;
use paceline::optim::*;

use crate::measure::{quantile, race, repeat};
use crate::model::{Model, pusher};
use crate::process::Process;
use crate::report::{Report, Target};
use crate::shapes::{self, Shapes};
use crate::{Result, heap, traffic};

const LIMIT: &str = "a loop that only moves its bytes";
const COMPACT: [(&str, MomentFormat); 2] =
    [("16-bit", MomentFormat::Bits16), ("8-bit", MomentFormat::Bits8)];

pub fn random(len: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(len as u64);
    (0..len).map(|_| rng.f32() - 0.5).collect()
}

/// An AdamW state, with weights and a gradient for it.
pub fn adamw(len: usize, threads: usize) -> Result<(State, Vec<f32>, Vec<f32>)> {
    let mut state = State::new(AdamW::new(1e-3), len)?;
    state.set_threads(&Threads::new(threads)?);
    Ok((state, random(len), random(len)))
}

fn rule(format: MomentFormat) -> AdamW {
    AdamW::new(1e-3).moment_format(format)
}

/// PyTorch and DeepSpeed, each in a process that keeps running from one model to the next.
struct Peers([Process; 2]);

impl Peers {
    fn start() -> Result<Self> {
        Ok(Self([Process::python()?, Process::python()?]))
    }

    fn set(&mut self, shapes: &Shapes, threads: usize) -> Result<[impl FnMut(u64) -> f64; 2]> {
        self.0[0].set("fused", threads, shapes)?;
        self.0[1].set("deepspeed", threads, shapes)?;
        Ok(self.0.each_mut().map(Process::turns))
    }
}

fn faster(torch: f64, deepspeed: f64) -> (&'static str, f64) {
    if torch <= deepspeed { ("PyTorch", torch) } else { ("DeepSpeed", deepspeed) }
}

pub fn models(report: &mut Report) -> Result {
    let mut peers = Peers::start()?;
    for shapes in shapes::all() {
        let (name, len) = (shapes.name, shapes.total());
        let mut model = Model::new(&shapes, rule(MomentFormat::F32), WeightFormat::F32)?;
        for threads in [1, 2] {
            let mut push =
                repeat(pusher(model.on(threads)?.store(rule(MomentFormat::F32), threads)?)?);
            let [torch, deepspeed] = &mut peers.set(&shapes, threads)?;
            let [step, push, torch, deepspeed, in_place, copying] = race([
                &mut repeat(|| model.step()),
                &mut push,
                torch,
                deepspeed,
                &mut traffic::step(len, threads, 4, &[4; 3], false),
                &mut traffic::step(len, threads, 4, &[4; 3], true),
            ]);
            let (peer, theirs) = faster(torch, deepspeed);
            for (call, ours, goal, least) in
                [("`ModelState::step`", step, 1.3, in_place), ("`Store::push`", push, 1.0, copying)]
            {
                let work = format!("{call}, {name}, threads: {threads}");
                report.time(&work, ours, peer, theirs, Target::Ahead(goal));
                // The small model fits a cache.
                if theirs < goal * ours && len > 1 << 20 {
                    report.limit(&work, ours, LIMIT, least);
                }
            }
        }
    }
    let shapes = shapes::distilgpt2();
    let mut model = Model::new(&shapes, rule(MomentFormat::F32), WeightFormat::F32)?;
    model.on(2)?;
    let (extra, state) = (heap::watch(|| model.step()).1.peak, 12.0 * shapes.total() as f64);
    let work = "extra heap of `ModelState::step`, distilgpt2";
    report.bytes(work, extra, "weights and moments", state, Target::Within(0.01));
    Ok(())
}

pub fn compact(report: &mut Report) -> Result {
    let (shapes, mut peers) = (shapes::distilgpt2(), Peers::start()?);
    let mut exact = Model::new(&shapes, rule(MomentFormat::F32), WeightFormat::F32)?;
    let [wide, narrow] = COMPACT.map(|it| Model::new(&shapes, rule(it.1), WeightFormat::F32));
    let (mut wide, mut narrow, len) = (wide?, narrow?, shapes.total());
    let work = |at: usize, threads| {
        format!("`ModelState::step`, {} moments, threads: {threads}", COMPACT[at].0)
    };

    let [single, ours @ ..] = race([
        &mut repeat(|| exact.step()),
        &mut repeat(|| wide.step()),
        &mut repeat(|| narrow.step()),
    ]);
    for (at, ours) in ours.into_iter().enumerate() {
        report.time(&work(at, 1), ours, "f32 moments", single, Target::Ahead(1.0));
    }
    drop(exact);

    let (wide, narrow) = (wide.on(2)?, narrow.on(2)?);
    let times = {
        let [torch, deepspeed] = &mut peers.set(&shapes, 2)?;
        race([
            &mut repeat(|| wide.step()),
            &mut repeat(|| narrow.step()),
            &mut traffic::step(len, 2, 4, &[4, 2, 2], false),
            &mut traffic::step(len, 2, 4, &[4, 1, 1], false),
            torch,
            deepspeed,
        ])
    };
    let (peer, theirs) = faster(times[4], times[5]);
    for (at, goal) in [1.7, 2.0].into_iter().enumerate() {
        report.time(&work(at, 2), times[at], peer, theirs, Target::Ahead(goal));
        report.limit(&work(at, 2), times[at], LIMIT, times[2 + at]);
    }
    // A step of these takes seconds, so each gets three.
    let mut slow = Vec::new();
    for name in ["bitsandbytes", "torchao"] {
        peers.0[0].set(name, 2, &shapes)?;
        peers.0[0].run(2)?;
        let mut times = (0..3).map(|_| peers.0[0].run(1)).collect::<Result<Vec<_>>>()?;
        slow.push((quantile(&mut times, 0.5), name));
    }
    let (theirs, peer) = if slow[0].0 < slow[1].0 { slow[0] } else { slow[1] };
    report.time(
        &work(1, 2),
        times[1],
        &format!("{peer}'s 8-bit AdamW"),
        theirs,
        Target::Ahead(10.0),
    );

    let mut half = Model::new(&shapes, rule(MomentFormat::Bits16), WeightFormat::Bf16)?;
    let (half, [eager, compiled]) = (half.on(2)?, &mut peers.0);
    eager.set("fused_with_master", 2, &shapes)?;
    compiled.set("compiled_with_master", 2, &shapes)?;
    let [ours, eager, compiled, least] = race([
        &mut repeat(|| half.step()),
        &mut eager.turns(),
        &mut compiled.turns(),
        &mut traffic::step(len, 2, 2, &[2; 4], false),
    ]);
    let work = "`ModelState::step`, bf16 weights and gradients, 16-bit moments, threads: 2";
    report.time(work, ours, "PyTorch with an f32 master", eager, Target::Ahead(2.0));
    report.time(work, ours, "the same through `torch.compile`", compiled, Target::Ahead(2.0));
    report.limit(work, ours, LIMIT, least);
    Ok(())
}

/// Bytes a weight, with the weights themselves.
pub fn memory(report: &mut Report) -> Result {
    let shapes = shapes::distilgpt2();
    let mut row = |work: &str, bytes: f64, most: f64| {
        let each = (100.0 * bytes / shapes.total() as f64).round() / 100.0;
        report.row(work, each, "the most allowed", most, Target::Within(1.0), |it| {
            format!("{it:.2} B")
        });
    };
    for (work, moments, weights, most) in [
        ("bytes a weight in place, 16-bit moments", MomentFormat::Bits16, WeightFormat::F32, 8.0),
        ("bytes a weight in place, 8-bit moments", MomentFormat::Bits8, WeightFormat::F32, 6.1),
        (
            "bytes a weight in place, bf16 with 16-bit moments",
            MomentFormat::Bits16,
            WeightFormat::Bf16,
            8.0,
        ),
    ] {
        let (model, usage) = heap::watch(|| Model::new(&shapes, rule(moments), weights));
        let gradients = shapes.total() * if weights == WeightFormat::F32 { 4 } else { 2 };
        row(work, model.map(|_| usage.held - gradients as f64)?, most);
    }
    let model = Model::new(&shapes, Sgd::new(0.0), WeightFormat::F32)?;
    let (push, usage) = heap::watch(|| {
        let mut push = pusher(model.store(rule(MomentFormat::Bits8), 1)?)?;
        (0..4).for_each(|_| push());
        Result::Ok(push)
    });
    let held = push.map(|_| usage.held - 4.0 * shapes.total() as f64)?;
    row("bytes a weight in a store, 8-bit moments", held, 12.5);
    Ok(())
}

/// One of each kind of arithmetic, by its name in `peers.py`.
pub fn each_rule() -> [(&'static str, Optimizer); 10] {
    [
        ("RMSprop", RmsProp::new(1e-3).into()),
        ("centered RMSprop with momentum", RmsProp::new(1e-3).centered(true).momentum(0.9).into()),
        ("AMSGrad", AdamW::new(1e-3).amsgrad(true).into()),
        ("NAdam", NAdam::new(1e-3).into()),
        ("RAdam", RAdam::new(1e-3).into()),
        ("Lion", Lion::new(1e-4).into()),
        ("AdamW", AdamW::new(1e-3).into()),
        ("Adagrad", Adagrad::new(1e-3).into()),
        ("SGD", Sgd::new(1e-3).into()),
        ("SGD with momentum", Sgd::new(1e-3).momentum(0.9).into()),
    ]
}

/// The rules for which PyTorch has no fused kernel, and AMSGrad, for which it has.
pub fn rules(report: &mut Report) -> Result {
    let (shapes, Peers([mut eager, mut compiled])) = (shapes::distilgpt2(), Peers::start()?);
    for (name, optimizer) in &each_rule()[..6] {
        let mut model = Model::new(&shapes, *optimizer, WeightFormat::F32)?;
        let model = model.on(2)?;
        // RAdam's first steps are of another kind.
        (0..shapes.lens.len()).try_for_each(|tensor| model.state.set_steps(tensor, 1000))?;
        eager.set("eager", 2, format_args!("{name};{shapes}"))?;
        compiled.set("compiled", 2, format_args!("{name};{shapes}"))?;
        let [ours, eager, compiled, least] = race([
            &mut repeat(|| model.step()),
            &mut eager.turns(),
            &mut compiled.turns(),
            &mut traffic::step(
                shapes.total(),
                2,
                4,
                &vec![
                    4;
                    1 + optimizer
                        .columns(2, WeightFormat::F32)
                        .filter(|it| it.elements() == 2)
                        .count()
                ],
                false,
            ),
        ]);
        let work = format!("`ModelState::step`, {name}, threads: 2");
        match *name {
            "AMSGrad" => report.time(&work, ours, "PyTorch, fused", eager, Target::Ahead(1.3)),
            _ => report.time(&work, ours, "PyTorch", eager, Target::Ahead(3.0)),
        }
        report.time(
            &work,
            ours,
            "its formula through `torch.compile`",
            compiled,
            Target::Ahead(1.3),
        );
        if compiled.min(eager) < 1.3 * ours {
            report.limit(&work, ours, LIMIT, least);
        }
    }
    Ok(())
}

pub fn average(report: &mut Report) -> Result {
    let shapes = shapes::distilgpt2();
    let (model, plain) =
        (Model::new(&shapes, Sgd::new(0.0), WeightFormat::F32)?, rule(MomentFormat::F32));
    let [with, without] = race([
        &mut repeat(pusher(model.store(plain.average_decay(0.999), 2)?)?),
        &mut repeat(pusher(model.store(plain, 2)?)?),
    ]);
    let work = "`Store::push` with averaged weights, threads: 2";
    report.time(work, with, "without", without, Target::Within(1.3));
    Ok(())
}
