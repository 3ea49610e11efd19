//! Panics, which no input from C is known to cause.

use std::ffi::{CStr, c_void};
use std::sync::atomic::{AtomicBool, Ordering};

use paceline::optim::Schedule;
use paceline::params::Store;

use crate::pointer::{In, Owned};
use crate::status::*;
use crate::store::{PacelineStore, paceline_store_push};

fn last_error() -> String {
    // SAFETY: it is a string until this thread's next failed call.
    unsafe { CStr::from_ptr(paceline_last_error()) }.to_string_lossy().into()
}

#[test]
fn a_panic_in_a_push_is_a_status_and_the_store_goes_on() {
    // Relaxed: one thread uses it.
    static ARMED: AtomicBool = AtomicBool::new(false);
    let schedule = Schedule::custom(|_| match ARMED.swap(false, Ordering::Relaxed) {
        true => panic!("staged\0{}", 7),
        false => 1.0,
    });
    let store = Store::builder().tensor("w", [1], [0.0]).schedule(schedule).build().unwrap();
    let store = PacelineStore(store);
    let (gradient, len, mut version) = ([1.0f32], 1, 0);
    let (name, gradient) = (In::from(c"w".as_ptr()), In::from(gradient.as_ptr().cast::<c_void>()));
    let mut push = || {
        paceline_store_push(
            (&raw const store).into(),
            (&raw const name).into(),
            crate::values::PACELINE_F32,
            (&raw const gradient).into(),
            (&raw const len).into(),
            1,
            (&mut version).into(),
            (&mut 0.0).into(),
        )
    };
    ARMED.store(true, Ordering::Relaxed);
    assert_eq!(push(), PACELINE_ERROR_PANIC);
    assert_eq!(last_error(), "paceline panicked: staged\\07");
    assert_eq!(std::thread::spawn(last_error).join().unwrap(), "");
    assert_eq!((push(), version), (PACELINE_OK, 1));
}

#[test]
fn a_panic_in_a_drop_stays_inside() {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("in a drop");
        }
    }
    assert_eq!(guard(|| std::panic::panic_any(Bomb)), PACELINE_ERROR_PANIC);
    assert_eq!(last_error(), "paceline panicked: no message");
    Owned::from(Box::new(Bomb)).free();
    assert_eq!(last_error(), "paceline panicked: in a drop");
}

#[test]
fn every_function_runs_in_the_guard() {
    let mut guarded = 0;
    for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src")).unwrap() {
        let source = std::fs::read_to_string(file.unwrap().path()).unwrap();
        for function in source.split("pub extern \"C\" fn ").skip(1) {
            let (name, _) = function.split_once('(').unwrap();
            let first_line = function.split_once("{\n").unwrap().1.lines().next().unwrap().trim();
            let inside = first_line.starts_with("guard(|| ") || first_line.ends_with(".free();");
            assert!(
                inside || ["paceline_last_error", "paceline_revision"].contains(&name),
                "{name}"
            );
            guarded += usize::from(inside);
        }
    }
    assert!(guarded > 50);
}

/// What the header promises of threads, which no C compiler checks.
const _: () = {
    use crate::{builder::*, cluster::*, fleet::*, publish::*, snapshot::*, state::*};
    const fn shared<T: Send + Sync>() {}
    shared::<(PacelineStoreBuilder, PacelineStore, PacelineSnapshot, PacelineState)>();
    shared::<(crate::checkpoint::PacelineCheckpoint, crate::threads::PacelineThreads)>();
    shared::<crate::model_state::PacelineModelState>();
    shared::<(PacelineCluster, PacelineNode, PacelineSweeper)>();
    shared::<(PacelinePublisher, PacelinePublication, PacelineFollower)>();
    shared::<(PacelineFleet, PacelineDevice, PacelineReservation)>();
};
