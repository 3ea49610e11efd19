//! Helper threads, and how they take turns with PyTorch's.
//!
//! After each operation, PyTorch's OpenMP threads spin for some milliseconds, on the cores that our
//! helpers need. So a large step runs inside a parallel region of PyTorch's own runtime: the calling
//! thread takes the step, and the rest of the team sleeps until it is done.

#![allow(unsafe_code)]

use std::ffi::{c_uint, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Mutex, Once, PoisonError};
use std::{ptr, thread};

use pyo3::prelude::*;

use crate::error::Result;

type Body = extern "C" fn(*mut c_void);
/// `GOMP_parallel`, which GNU's, LLVM's and Intel's runtimes all export.
type Parallel = unsafe extern "C" fn(Body, *mut c_void, c_uint, c_uint);

#[pyclass(frozen, module = "paceline._native")]
#[derive(Debug)]
pub(crate) struct Threads {
    pub(crate) helpers: paceline::Threads,
    parallel: Option<Parallel>,
}

#[pymethods]
impl Threads {
    /// `parallel` is the address of `GOMP_parallel` in a library that stays loaded, or 0.
    #[new]
    fn new(count: usize, parallel: usize) -> Result<Self> {
        let parallel = ptr::with_exposed_provenance::<c_void>(parallel);
        // SAFETY: Python has looked the address up by that name, and null is `None`.
        let parallel = unsafe { std::mem::transmute::<*const c_void, Option<Parallel>>(parallel) };
        Ok(Self { helpers: paceline::Threads::new(count)?, parallel })
    }
}

impl Threads {
    /// Calls `work` on this thread, without the GIL and while the OpenMP team sleeps.
    pub(crate) fn run<R: Send>(&self, py: Python<'_>, work: impl FnOnce() -> R + Send) -> R {
        py.detach(|| match self.parallel {
            Some(parallel) => in_region(parallel, work),
            None => work(),
        })
    }
}

fn in_region<R: Send>(parallel: Parallel, work: impl FnOnce() -> R + Send) -> R {
    type Job<'a> = &'a (dyn Fn() + Sync);

    extern "C" fn body(job: *mut c_void) {
        // SAFETY: this is the address of the `Job` below, which outlives the region.
        let job: Job = unsafe { *job.cast() };
        job();
    }

    let (caller, done) = (thread::current().id(), Once::new());
    let slot = Mutex::new((Some(work), None));
    let job: Job = &|| {
        if thread::current().id() != caller {
            return done.wait();
        }
        let (work, result) = &mut *slot.lock().unwrap_or_else(PoisonError::into_inner);
        // A panic must not unwind through the runtime.
        *result = work.take().map(|work| catch_unwind(AssertUnwindSafe(work)));
        done.call_once(|| {});
    };
    // SAFETY: the runtime calls `body` with this address on each thread of the team, the caller
    // included, and returns when all have. The zeros ask for the usual team and no flags.
    unsafe { parallel(body, (&raw const job).cast_mut().cast(), 0, 0) };
    let (_, result) = slot.into_inner().unwrap_or_else(PoisonError::into_inner);
    result.expect("the caller is in its own team").unwrap_or_else(|panic| resume_unwind(panic))
}
