//! What one pusher pays.

use std::time::Duration;

use paceline::optim::{AdamW, Clip};
use paceline::params::{Applier, Store, StoreBuilder};

use crate::measure::{quantile, race, repeat, seconds};
use crate::optim::{adamw, random};
use crate::report::{Report, Target};
use crate::{Result, heap};

/// `count` tensors of `len` values, named by their numbers, under AdamW.
pub fn model(count: usize, len: usize) -> StoreBuilder {
    let (builder, values) = (Store::builder().optimizer(AdamW::new(1e-3)), random(len));
    (0..count).fold(builder, |builder, index| builder.tensor(index.to_string(), [len], &values))
}

/// Pushes a gradient for the first tensor.
pub fn pusher(store: &Store) -> Result<impl FnMut() + Send + use<>> {
    let (store, id) = (store.clone(), store.id("0")?);
    let gradient = random(store.snapshot().get(id)?.len());
    Ok(move || _ = store.push([(id, &gradient)]).unwrap())
}

/// What it costs to write a new version instead of changing the old one.
pub fn against_step(report: &mut Report) -> Result {
    for (size, len) in [("64K", 1 << 16), ("1M", 1 << 20), ("16M", 1 << 24)] {
        let (store, (mut state, mut weights, gradient)) = (model(1, len).build()?, adamw(len, 1)?);
        let [push, step] = race([
            &mut repeat(pusher(&store)?),
            &mut repeat(|| state.step(&mut weights, &gradient).unwrap()),
        ]);
        let work = format!("push, AdamW, {size}");
        report.time(&work, push, "`step`", step, Target::Within(1.3));
    }
    Ok(())
}

pub fn overheads(report: &mut Report) -> Result {
    let (count, len) = (300, 256);
    let store = model(count, len).build()?;
    let mut gradients = store.new_gradients()?;
    gradients.as_mut_slice().copy_from_slice(&random(count * len));
    let flat = model(1, count * len).build()?;
    let [ours, arithmetic] =
        race([&mut repeat(|| store.push(&gradients).unwrap()), &mut repeat(pusher(&flat)?)])
            .map(|time| time / count as f64);
    let (work, peer) =
        ("push of 300 tensors of 256, a tensor", "its share of a push to one flat tensor");
    report.time(work, ours, peer, arithmetic, Target::Above(150e-9));

    let [many, few] = [model(10_000, len).build()?, model(2, len).build()?];
    let [many, few] = race([&mut repeat(pusher(&many)?), &mut repeat(pusher(&few)?)]);
    report.time("one-tensor push into 10,000", many, "into 2", few, Target::Within(5.0));

    let [plain, keyed] = [model(2, len).build()?, model(2, len).build()?];
    let (id, gradient, mut numbers) = (keyed.id("0")?, random(len), 0..);
    let mut push = || {
        let key = numbers.next().map(|number| (0, number));
        keyed.prepare().gradients([(id, &gradient)]).keys(key).commit().unwrap()
    };
    let mut held_after = |pushes| heap::watch(|| (0..pushes).for_each(|_| _ = push())).1.peak;
    let (early, all) = (held_after(10_000), held_after(1_000_000));
    let work = "growth of the heap over a million keyed pushes";
    report.bytes(work, all, "over the first 10,000", early, Target::Within(1.0));
    let [keyed, plain] = race([&mut repeat(push), &mut repeat(pusher(&plain)?)]);
    report.time(
        "keyed push after a million keys",
        keyed,
        "a plain push",
        plain,
        Target::Above(200e-9),
    );
    Ok(())
}

pub fn large(report: &mut Report) -> Result {
    let len = 1 << 24;
    let gradients = [(); 4].map(|()| random(len));
    let builder = Store::builder().optimizer(AdamW::new(1e-3));
    let (store, usage) = heap::watch(|| {
        let store = builder.tensor("0", [len], &gradients[0]).build()?;
        (0..10).try_for_each(|_| store.push([("0", &gradients[0])]).map(drop)).map(|()| store)
    });
    let (work, state) = ("peak heap of a store, one pusher, 16M, AdamW", (3 * 4 * len) as f64);
    report.bytes(work, usage.peak, "weights and moments", state, Target::Within(2.1));

    // A clip by norm reads every gradient twice, so four cost it more.
    let clipped = model(1, len).clip(Clip::GlobalNorm(1.0)).build()?;
    for (kind, store, target) in
        [("", store?, Target::Within(1.8)), (", global clip", clipped, Target::None)]
    {
        let mean = || {
            let sets = gradients.iter().map(|gradient| [("0", gradient)]);
            sets.fold(store.prepare(), |push, set| push.gradients(set)).commit().unwrap()
        };
        let [four, one] = race([&mut repeat(mean), &mut repeat(pusher(&store)?)]);
        let work = format!("push of the mean of 4 gradients, 16M{kind}");
        report.time(&work, four, "of one", one, target);
    }
    Ok(())
}

/// The applier has gone to sleep before each submit, so each pays for waking it.
pub fn submit(report: &mut Report) -> Result {
    let store = model(1, 1 << 20).build()?;
    let (applier, mut push) = (Applier::new(&store)?, pusher(&store)?);
    let mut gradients = store.new_gradients()?;
    gradients.as_mut_slice().copy_from_slice(&random(1 << 20));
    let (mut submits, mut pushes) = (Vec::new(), Vec::new());
    for _ in 0..2000 {
        pushes.push(seconds(&mut push));
        let mut ticket = None;
        submits.push(seconds(|| ticket = applier.submit(gradients).ok()));
        gradients = ticket.ok_or("the applier was full")?.wait(Duration::from_secs(10))?.gradients;
    }
    let (submit, push) = (quantile(&mut submits, 0.99), quantile(&mut pushes, 0.99));
    report.time("submit, 1M, p99", submit, "push, p99", push, Target::Ahead(50.0));
    Ok(())
}
