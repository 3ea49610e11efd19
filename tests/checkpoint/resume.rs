//! Saving and loading our own checkpoints.

use std::sync::atomic::{AtomicBool, Ordering};

use paceline::Error;
use paceline::checkpoint::{self, Checkpoint};
use paceline::ledger::Ledger;
use paceline::optim::{Adam, AdamW, Clip, Schedule, Sgd, State};
use paceline::params::Store;
use safetensors::SafeTensors;

use crate::{Scratch, assert_resumes, contents, train, trained};

#[test]
fn resuming_gives_the_same_bits_as_never_stopping() {
    let scratch = Scratch::new();
    for pushes in [0, 1, 7, 45] {
        checkpoint::save(&trained(pushes), scratch.path("a")).unwrap();
        assert_resumes(checkpoint::load(scratch.path("a")).unwrap().build().unwrap());

        let live = trained(9);
        live.restore(checkpoint::load(scratch.path("a")).unwrap()).unwrap();
        assert_eq!(live.version(), pushes);
        assert_resumes(live);

        Checkpoint::load(scratch.path("a")).unwrap().save(scratch.path("b")).unwrap();
        let [a, b] = ["a", "b"].map(|name| std::fs::read(scratch.path(name)).unwrap());
        assert!(a == b && scratch.names() == ["a", "b"]);
    }
}

#[test]
fn a_save_holds_one_whole_version_while_pushes_go_on() {
    let (scratch, store, stop) = (Scratch::new(), trained(0), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !stop.load(Ordering::Relaxed) && store.version() < 20_000 {
                train(&store, store.version() + 10);
            }
        });
        (0..8).for_each(|n| checkpoint::save(&store, scratch.path(&n.to_string())).unwrap());
        stop.store(true, Ordering::Relaxed);
    });
    for name in scratch.names() {
        assert_resumes(checkpoint::load(scratch.path(&name)).unwrap().build().unwrap());
    }
}

#[test]
fn another_rule_is_refused_until_the_state_is_dropped_on_purpose() {
    let (scratch, store) = (Scratch::new(), trained(5));
    checkpoint::save(&store, scratch.path("a")).unwrap();
    let load = || checkpoint::load(scratch.path("a")).unwrap();
    let error = load().optimizer(Sgd::new(1.0)).build().unwrap_err();
    assert!(
        matches!(error, Error::OptimizerChanged { .. })
            && error.to_string().contains("reset_optimizer")
    );

    let fresh = load().reset_optimizer().optimizer(Sgd::new(1.0)).clip(None).build().unwrap();
    assert_eq!(contents(&fresh), contents(&store));
    fresh.push([("plain", &[8.0])]).unwrap();
    assert_eq!(
        fresh.snapshot().get("plain").unwrap()[0],
        store.snapshot().get("plain").unwrap()[0] - 8.0
    );

    let retuned = load().optimizer(AdamW::new(0.5)).ledger(Ledger::new()).build().unwrap();
    assert_eq!((retuned.learning_rate(), retuned.snapshot().ledger()), (0.5, &Ledger::new()));
}

#[test]
fn a_closure_for_a_schedule_must_be_given_again() {
    let scratch = Scratch::new();
    let store = Store::builder().schedule(Schedule::custom(|_| 0.5)).build().unwrap();
    checkpoint::save(&store, scratch.path("a")).unwrap();
    let load = || checkpoint::load(scratch.path("a")).unwrap();
    assert!(load().build().unwrap_err().to_string().contains("schedule(..)"));
    load().schedule(Schedule::custom(|_| 0.5)).build().unwrap();
}

#[test]
fn every_section_comes_back_and_no_name_collides_with_ours() {
    let names = [
        "w",
        "",
        "__metadata__",
        "paceline.moment1.w",
        "paceline.user.w",
        "paceline.manifest",
        "paceline.format",
        "paceline.checksum",
        "paceline.state.moment1.w",
        "\"quoted\"\n\0 é😀",
    ];
    let scratch = Scratch::new();
    let builder = Store::builder().optimizer(Adam::new(0.1));
    let store = names.iter().fold(builder, |it, name| it.tensor(name, [], [name.len() as f32]));
    let store = store.build().unwrap();
    let (mut state, mut weights) = (State::new(Adam::new(0.1), 70_000).unwrap(), vec![1.0; 70_000]);
    state.set_clip(Clip::Value(0.5)).unwrap();
    state.set_gradient_scale(0.7).unwrap();
    let gradient: Vec<f32> = (0..70_000).map(|at| (at % 13) as f32 / 9.0).collect();
    state.step(&mut weights, &gradient).unwrap();
    let mut ledger = Ledger::with_max_runs(9).unwrap();
    ledger.record([(0, 3), (0, 5)]).unwrap();
    ledger.retire(u64::MAX);

    let all = names.iter().fold(Checkpoint::new().store(&store), |all, &name| {
        all.state(name, &state).ledger(name, &ledger).metadata(name, format!("of {name}"))
    });
    all.save(scratch.path("a")).unwrap();
    drop(all);
    let mut loaded = Checkpoint::load(scratch.path("a")).unwrap();
    assert_eq!(contents(&loaded.take_store().unwrap().build().unwrap()), contents(&store));
    let before = weights.clone();
    state.step(&mut weights, &gradient).unwrap();
    for name in names {
        assert_eq!(loaded.take_metadata(name).unwrap(), format!("of {name}"));
        assert_eq!(loaded.take_ledger(name).unwrap(), ledger);
        let (mut state, mut resumed) = (loaded.take_state(name).unwrap(), before.clone());
        state.step(&mut resumed, &gradient).unwrap();
        assert!(resumed == weights && state.steps() == 2);
    }
    assert_eq!(
        loaded.take_ledger("w").unwrap_err().to_string(),
        r#"the checkpoint has no ledger "w""#
    );
    assert!(matches!(loaded.take_store(), Err(Error::MissingSection { .. })));

    let bytes = std::fs::read(scratch.path("a")).unwrap();
    assert_eq!(
        SafeTensors::deserialize(&bytes).unwrap().tensor("w").unwrap().data(),
        1f32.to_le_bytes()
    );
    let error = checkpoint::export(&store.snapshot(), scratch.path("b")).unwrap_err();
    assert!(error.to_string().contains("__metadata__") && scratch.names() == ["a"]);
}

#[test]
fn a_path_that_cannot_be_written_is_named() {
    let scratch = Scratch::new();
    for path in [scratch.path("absent/a"), scratch.path("")] {
        let error = checkpoint::save(&trained(0), &path).unwrap_err();
        assert!(
            matches!(error, Error::Io { .. }) && error.to_string().contains(path.to_str().unwrap())
        );
    }
    assert!(scratch.names().is_empty());
}

#[cfg(unix)]
#[test]
fn replacing_a_file_keeps_its_permissions_and_the_links_to_it() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let scratch = Scratch::new();
    let real = scratch.write("real", "old");
    std::fs::set_permissions(&real, PermissionsExt::from_mode(0o600)).unwrap();
    symlink(&real, scratch.path("link")).unwrap();
    checkpoint::save(&trained(2), scratch.path("link")).unwrap();
    assert!(scratch.path("link").is_symlink() && checkpoint::load(&real).is_ok());
    assert_eq!(real.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[cfg(feature = "zstd")]
#[test]
fn a_compressed_file_is_a_zstd_stream_of_the_plain_one() {
    let scratch = Scratch::new();
    // The header spans several blocks, and the state's zeros compress.
    let (store, state) = (trained(5), State::new(Adam::new(0.1), 1 << 20).unwrap());
    let all = Checkpoint::new().store(&store).state("s", &state).metadata("k", "v".repeat(300_000));
    let [plain, packed] = ["a", "a.zst"].map(|name| {
        all.save(scratch.path(name)).unwrap();
        std::fs::read(scratch.path(name)).unwrap()
    });
    assert!(packed.len() < plain.len() / 10 && zstd::decode_all(&packed[..]).unwrap() == plain);
    assert_resumes(checkpoint::load(scratch.path("a.zst")).unwrap().build().unwrap());
    for cut in [3, 20, 200_000, packed.len() - 1] {
        assert!(checkpoint::load(scratch.write("cut", &packed[..cut])).is_err(), "{cut}");
    }
}

#[cfg(not(feature = "zstd"))]
#[test]
fn compression_without_its_feature_says_so() {
    let scratch = Scratch::new();
    let saving = checkpoint::save(&trained(0), scratch.path("a.zst")).unwrap_err();
    let loading = checkpoint::load(scratch.write("b", [0x28, 0xB5, 0x2F, 0xFD, 0, 0])).unwrap_err();
    assert!([saving, loading].iter().all(|error| error.to_string().contains("feature \"zstd\"")));
}
