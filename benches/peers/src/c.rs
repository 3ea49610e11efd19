//! Calls through the shared C library, against the same calls from Rust.
//!
//! The library is opened at run time, so nothing is inlined across the boundary. Its own copy of
//! paceline pays for position-independent code and thread-local storage, as a C program's would.

use std::ffi::{c_char, c_void};
use std::hint::black_box;
use std::ptr::{null, null_mut};
use std::time::Duration;

use libloading::Library;
use paceline::cluster::{Cluster, NodeSpec, Sample};
use paceline::optim::{AdamW, State};
use paceline::scheduler::{DeviceSpec, Fleet, Job};

use crate::Result;
use crate::measure::{race, repeat};
use crate::optim::random;
use crate::push::model;
use crate::report::{Report, Target};

/// So few values that the call is not lost in the arithmetic.
const LEN: usize = 16;

/// The stores that each side pushes to in turn, so that no one store's place in the heap decides.
const STORES: usize = 8;

// From `paceline.h`.
const F32: i32 = 1;
const ADAMW: i32 = 13;
const POLICY_LEAST_LOADED: i32 = 41;
const LATENCY_SECONDS: i32 = 240;
type Handle = *mut c_void;
type Fields = *const Field;
type Name = *const c_char;

#[repr(C)]
struct Field(i32, f64);

/// One cache line, so that neither side's loads straddle two.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line([f32; LEN]);

/// Makes a closure of each function, which panics unless the status is 0.
macro_rules! functions {
    ($library:ident; $($name:ident($($argument:ident: $type:ty),*) $(-> $status:ty)?;)*) => {$(
        let name = concat!("paceline_", stringify!($name));
        // SAFETY: the types are those of the header.
        let symbol = unsafe { $library.get(name.as_bytes()) }?;
        let function: unsafe extern "C" fn($($type),*) $(-> $status)? = *symbol;
        let $name = move |$($argument: $type),*| {
            // SAFETY: every call below passes live handles, and arrays with their own lengths.
            let _status = unsafe { function($($argument),*) };
            $(assert!(_status == 0 as $status);)?
        };
    )*};
}

fn made(make: impl FnOnce(*mut Handle)) -> Handle {
    let mut handle = null_mut();
    make(&mut handle);
    handle
}

pub fn calls(report: &mut Report) -> Result {
    // cargo builds it there as a dependency of this package.
    let folder = std::env::current_exe()?.with_file_name("deps");
    // SAFETY: the library runs nothing of its own on loading.
    let library = unsafe { Library::new(folder.join(libloading::library_filename("paceline_c"))) }?;
    // It stays loaded, with the few handles made here, until the process ends.
    let library = Box::leak(Box::new(library));
    functions! { library;
        store_builder_new(out: *mut Handle) -> i32;
        store_builder_tensor(
            to: Handle, name: Name, shape: *const usize, rank: usize, values: *const f32, len: usize
        ) -> i32;
        store_builder_optimizer(
            to: Handle, rule: i32, rate: f64, fields: Fields, count: usize
        ) -> i32;
        store_builder_build(builder: Handle, out: *mut Handle) -> i32;
        store_version(store: Handle, out: *mut u64) -> i32;
        store_snapshot(store: Handle, out: *mut Handle) -> i32;
        store_push(
            store: Handle, names: *const Name, precision: i32, gradients: *const *const f32,
            lens: *const usize, count: usize, version: *mut u64, norm: *mut f64
        ) -> i32;
        snapshot_refresh(snapshot: Handle, store: Handle) -> i32;
        snapshot_get(snapshot: Handle, name: Name, out: *mut *const f32, len: *mut usize) -> i32;
        snapshot_free(snapshot: Handle);
        state_new(
            rule: i32, rate: f64, fields: Fields, count: usize, len: usize, out: *mut Handle
        ) -> i32;
        state_step(
            state: Handle, weights: *mut f32, precision: i32, gradient: *const f32, len: usize,
            flags: u32, norm: *mut f64
        ) -> i32;
        cluster_new(fields: Fields, count: usize, out: *mut Handle) -> i32;
        cluster_register(
            cluster: Handle, name: Name, fields: Fields, count: usize, out: *mut Handle
        ) -> i32;
        node_heartbeat(node: Handle, fields: Fields, count: usize) -> i32;
        fleet_new(policy: i32, fields: Fields, count: usize, out: *mut Handle) -> i32;
        fleet_register(
            fleet: Handle, name: Name, node: Handle, fields: Fields, count: usize, out: *mut Handle
        ) -> i32;
        fleet_place(
            fleet: Handle, fields: Fields, count: usize, id: *mut u64, out: *mut Handle
        ) -> i32;
        reservation_free(reservation: Handle);
    }
    let mut row = |work: &str, calls: u8, [ours, rust]: [f64; 2]| {
        let target = Target::Above(20e-9 * f64::from(calls));
        report.time(&format!("from C: {work}"), ours, "from Rust", rust, target);
    };

    let mut line = Line([0.0; LEN]);
    line.0.copy_from_slice(&random(LEN));
    let (values, name) = (&line.0[..], c"0".as_ptr());
    let builder = made(store_builder_new);
    store_builder_tensor(builder, name, &LEN, 1, values.as_ptr(), LEN);
    store_builder_optimizer(builder, ADAMW, 1e-3, null(), 0);
    let (c_store, store) = (made(|out| store_builder_build(builder, out)), model(1, LEN).build()?);
    let ours = || store_version(c_store, &mut 0);
    row("the version", 1, race([&mut repeat(ours), &mut repeat(|| store.version())]));

    let ours = || snapshot_free(made(|out| store_snapshot(c_store, out)));
    row(
        "a snapshot, taken and freed, in two calls",
        2,
        race([&mut repeat(ours), &mut repeat(|| store.snapshot())]),
    );

    let (c_snapshot, snapshot) = (made(|out| store_snapshot(c_store, out)), store.snapshot());
    let ours = || snapshot_refresh(c_snapshot, c_store);
    row("a snapshot, refreshed", 1, race([&mut repeat(ours), &mut repeat(|| store.snapshot())]));

    let ours = || snapshot_get(c_snapshot, name, &mut null(), &mut 0);
    let rust = || snapshot.get(black_box("0")).unwrap();
    row("a tensor by name", 1, race([&mut repeat(ours), &mut repeat(rust)]));

    // Both sides build from a builder that stays alive, and push to stores that nobody reads.
    let rust_builder = model(1, LEN);
    let (mut c_stores, mut stores) = (Vec::new(), Vec::new());
    for _ in 0..STORES {
        c_stores.push(made(|out| store_builder_build(builder, out)));
        stores.push(rust_builder.clone().build()?);
    }
    let (mut c_turns, mut turns) = (c_stores.iter().cycle(), stores.iter().cycle());
    let ours = || {
        let store = *c_turns.next().unwrap();
        store_push(store, &name, F32, &values.as_ptr(), &LEN, 1, &mut 0, &mut 0.0);
    };
    let rust = || turns.next().unwrap().push([(black_box("0"), black_box(values))]).unwrap();
    row("a push of 16 values", 1, race([&mut repeat(ours), &mut repeat(rust)]));

    let c_state = made(|out| state_new(ADAMW, 1e-3, null(), 0, LEN, out));
    let mut state = State::new(AdamW::new(1e-3), LEN)?;
    let (mut c_weights, mut weights) = (line, line);
    let ours =
        || state_step(c_state, c_weights.0.as_mut_ptr(), F32, values.as_ptr(), LEN, 0, &mut 0.0);
    let rust = || state.step(black_box(&mut weights.0[..]), black_box(values)).unwrap();
    row("a step of 16 values", 1, race([&mut repeat(ours), &mut repeat(rust)]));

    let cluster = made(|out| cluster_new(null(), 0, out));
    let c_node = made(|out| cluster_register(cluster, name, null(), 0, out));
    let node = Cluster::new().register("0", NodeSpec::new())?;
    let ours = || node_heartbeat(c_node, &Field(LATENCY_SECONDS, 1e-3), 1);
    let rust =
        || node.record(Sample::heartbeat().latency(black_box(Duration::from_millis(1)))).unwrap();
    row("a heartbeat with a latency", 1, race([&mut repeat(ours), &mut repeat(rust)]));

    let (c_fleet, fleet) =
        (made(|out| fleet_new(POLICY_LEAST_LOADED, null(), 0, out)), Fleet::new());
    for name in [c"0", c"1", c"2", c"3"] {
        made(|out| fleet_register(c_fleet, name.as_ptr(), null_mut(), null(), 0, out));
        fleet.register(name.to_str()?, DeviceSpec::new())?;
    }
    let ours = || reservation_free(made(|out| fleet_place(c_fleet, null(), 0, &mut 0, out)));
    let rust = || fleet.place(&Job::new(())).unwrap();
    row(
        "a job, placed and released, in two calls",
        2,
        race([&mut repeat(ours), &mut repeat(rust)]),
    );
    Ok(())
}
