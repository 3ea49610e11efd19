//! The same gradients give the same bits: on any instruction set, with any number of threads.

use std::process::Command;

use paceline::optim::{Adagrad, Adam, AdamW, Clip, Optimizer, Schedule, Sgd, State};
use paceline::params::Store;
use paceline::{InstructionSet, Threads, Values};

use crate::random;

/// Of the run below. A change of the arithmetic changes it, and with it every user's results.
const CHECKSUM: u32 = 2_112_597_960;

fn checksum(threads: usize) -> u32 {
    let threads = Threads::new(threads).unwrap();
    let rules: [(Optimizer, _); 4] = [
        (Sgd::new(0.1).momentum(0.9).nesterov(true).into(), Some(Clip::Value(0.1))),
        (Adam::new(0.01).weight_decay(0.1).into(), Some(Clip::TensorNorm(1.0))),
        (AdamW::new(0.01).into(), Some(Clip::GlobalNorm(1.0))),
        (Adagrad::new(0.1).into(), None),
    ];
    let (large, small) = (random(1, 70_001), random(2, 45));
    let halves: Vec<u16> = large.iter().map(|value| value.to_bits() as u16 & 0xBBFF).collect();
    let mut hasher = crc32fast::Hasher::new();
    for (optimizer, clip) in rules {
        let builder = Store::builder().optimizer(optimizer).clip(clip).threads(&threads);
        let builder = builder.tensor("large", [large.len()], &large).tensor("small", [45], &small);
        let store = builder.schedule(Schedule::cosine(20, 0.1).warmup(3)).build().unwrap();
        let (mut state, mut weights) = (State::new(optimizer, large.len()).unwrap(), large.clone());
        state.set_threads(&threads);
        state.set_clip(clip).unwrap();
        for _ in 0..17 {
            let push = store.prepare().gradients([("large", &weights), ("small", &small)]);
            let push = push.weighted(2.0, [("large", Values::F16(&halves))]);
            hasher.update(&push.commit().unwrap().receipt().unwrap().grad_norm().to_le_bytes());
            hasher.update(&state.step(&mut weights, Values::Bf16(&halves)).unwrap().to_le_bytes());
        }
        let snapshot = store.snapshot();
        let all = [&weights, snapshot.get("large").unwrap(), snapshot.get("small").unwrap()];
        all.concat().iter().for_each(|value| hasher.update(&value.to_le_bytes()));
    }
    hasher.finalize()
}

#[test]
fn any_number_of_threads_gives_the_known_checksum() {
    println!("running on {}", InstructionSet::active().unwrap());
    for threads in [1, 2, 5] {
        assert_eq!(checksum(threads), CHECKSUM, "{threads} threads");
    }
}

/// The cap is read once, so each needs a process of its own.
#[test]
fn the_environment_caps_the_instruction_set_and_changes_no_bit() {
    let run = |cap: &str| {
        let output = Command::new(std::env::current_exe().unwrap())
            .args([
                "--exact",
                "--nocapture",
                "bits::any_number_of_threads_gives_the_known_checksum",
            ])
            .env("PACELINE_SIMD", cap)
            .output()
            .unwrap();
        (
            output.status.success(),
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        )
    };
    let (passed, output) = run("portable");
    assert!(passed && output.contains("running on portable"), "{output}");
    let (passed, output) = run("AVX2");
    assert!(passed && output.contains("running on") && !output.contains("avx512"), "{output}");
    let (passed, output) = run("sse9");
    assert!(!passed && output.contains("PACELINE_SIMD") && output.contains("sse9"), "{output}");
}

#[test]
fn a_push_large_enough_to_stream_equals_the_step_in_place() {
    let (mut weights, gradient) = (random(3, (2 << 20) + 77), random(4, (2 << 20) + 77));
    let builder =
        Store::builder().tensor("w", [weights.len()], &weights).optimizer(AdamW::new(0.1));
    let store = builder.threads(&Threads::new(2).unwrap()).build().unwrap();
    let mut state = State::new(AdamW::new(0.1), weights.len()).unwrap();
    for _ in 0..3 {
        let norm = state.step(&mut weights, &gradient).unwrap();
        assert_eq!(store.push([("w", &gradient)]).unwrap().grad_norm(), norm);
    }
    assert!(store.snapshot().get("w").unwrap() == weights);
}
