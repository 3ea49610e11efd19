//! Status codes, the last error, and the guard that every function runs in.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind};

use paceline::Error;
use paceline::cluster::ClusterError;
use paceline::publish::PublishError;
use paceline::scheduler::SchedulerError;

/// `PACELINE_OK`, or why a call was refused. Later releases may add codes.
pub type PacelineStatus = i32;

/// The call succeeded.
pub const PACELINE_OK: PacelineStatus = 0;
/// A pointer is null.
pub const PACELINE_ERROR_NULL: PacelineStatus = 1;
/// An array has the wrong length.
pub const PACELINE_ERROR_LENGTH: PacelineStatus = 2;
/// An argument is unknown, out of range, misaligned, given twice or not UTF-8.
pub const PACELINE_ERROR_ARGUMENT: PacelineStatus = 3;
/// Nothing has this name.
pub const PACELINE_ERROR_NOT_FOUND: PacelineStatus = 4;
/// Values hold a NaN or an infinity, or would put one in a weight or a moment.
pub const PACELINE_ERROR_NON_FINITE: PacelineStatus = 5;
/// The gradients were computed on a snapshot that is too old, or is of another store.
pub const PACELINE_ERROR_STALE: PacelineStatus = 6;
/// Only some of the push's keys are done, or the ledger has no room for them.
pub const PACELINE_ERROR_KEYS: PacelineStatus = 7;
/// A file is damaged, or is not what was asked for.
pub const PACELINE_ERROR_CHECKPOINT: PacelineStatus = 8;
/// The operating system refused a request.
pub const PACELINE_ERROR_IO: PacelineStatus = 9;
/// A tensor's buffer could not be allocated.
pub const PACELINE_ERROR_OUT_OF_MEMORY: PacelineStatus = 10;
/// The node or device has been removed, or replaced by another of its name.
pub const PACELINE_ERROR_REMOVED: PacelineStatus = 11;
/// No device has room for the job just now.
pub const PACELINE_ERROR_NO_ROOM: PacelineStatus = 12;
/// No device could run the job, even when idle.
pub const PACELINE_ERROR_UNFIT: PacelineStatus = 13;
/// The library has a bug, and panicked. The handles can still be freed.
pub const PACELINE_ERROR_PANIC: PacelineStatus = 14;
/// Any other cause.
pub const PACELINE_ERROR_OTHER: PacelineStatus = 15;
/// The time allowed has passed.
pub const PACELINE_ERROR_TIMEOUT: PacelineStatus = 16;
/// A live publisher has the name, or the publisher has all the followers that it allows.
pub const PACELINE_ERROR_IN_USE: PacelineStatus = 17;
/// The publisher has ended or died, and none has taken its place.
pub const PACELINE_ERROR_GONE: PacelineStatus = 18;

/// The revision of this header. It rises when something is added; nothing is changed or removed.
pub const PACELINE_REVISION: u32 = 2;

/// A status with its message. Boxed, so that success costs one word.
#[derive(Clone)]
pub(crate) struct Failure(Box<(PacelineStatus, String)>);

pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;

impl Failure {
    #[cold]
    pub(crate) fn new(status: PacelineStatus, message: impl ToString) -> Self {
        Self(Box::new((status, message.to_string())))
    }

    #[cold]
    pub(crate) fn argument(name: &str, value: impl Debug, expected: &str) -> Self {
        Self::new(PACELINE_ERROR_ARGUMENT, format_args!("{name} is {value:?}, expected {expected}"))
    }
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        let status = match &error {
            Error::Length { .. } => PACELINE_ERROR_LENGTH,
            Error::UnknownTensor { .. } => PACELINE_ERROR_NOT_FOUND,
            Error::NonFinite { .. } | Error::Overflow { .. } => PACELINE_ERROR_NON_FINITE,
            Error::Stale { .. } | Error::Incarnation { .. } => PACELINE_ERROR_STALE,
            Error::KeyConflict { .. } | Error::LedgerFull { .. } => PACELINE_ERROR_KEYS,
            Error::Checkpoint { .. } | Error::MissingSection { .. } => PACELINE_ERROR_CHECKPOINT,
            Error::Io { .. } => PACELINE_ERROR_IO,
            Error::OutOfMemory { .. } => PACELINE_ERROR_OUT_OF_MEMORY,
            Error::Panicked { .. } => PACELINE_ERROR_PANIC,
            Error::Cluster(ClusterError::Removed { .. })
            | Error::Scheduler(SchedulerError::Removed { .. }) => PACELINE_ERROR_REMOVED,
            Error::Scheduler(SchedulerError::NoRoom) => PACELINE_ERROR_NO_ROOM,
            Error::Scheduler(SchedulerError::Unfit(_)) => PACELINE_ERROR_UNFIT,
            Error::Timeout { .. } => PACELINE_ERROR_TIMEOUT,
            Error::Publish { cause, .. } => match cause {
                PublishError::InUse | PublishError::TooManyFollowers { .. } => {
                    PACELINE_ERROR_IN_USE
                }
                PublishError::Gone => PACELINE_ERROR_GONE,
                PublishError::Full { .. } => PACELINE_ERROR_OUT_OF_MEMORY,
                PublishError::OtherLayout { .. }
                | PublishError::Damaged { .. }
                | PublishError::NewerFormat { .. } => PACELINE_ERROR_CHECKPOINT,
                PublishError::NoStore | PublishError::Unwritten { .. } => PACELINE_ERROR_ARGUMENT,
                _ => PACELINE_ERROR_OTHER,
            },
            Error::Setting { .. }
            | Error::DuplicateName { .. }
            | Error::Frozen { .. }
            | Error::NotFloat { .. }
            | Error::OptimizerChanged { .. }
            | Error::Table(_)
            | Error::Cluster(ClusterError::InvalidSample { .. }) => PACELINE_ERROR_ARGUMENT,
            _ => PACELINE_ERROR_OTHER,
        };
        Self::new(status, error)
    }
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Runs the body of an exported function: an error or a panic becomes a status and a message.
#[inline(always)]
pub(crate) fn guard(body: impl FnOnce() -> Result) -> PacelineStatus {
    // A store, a cluster and a fleet change atomically, so a panic leaves them whole.
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => PACELINE_OK,
        Ok(Err(failure)) => record(failure),
        Err(payload) => record(describe(payload)),
    }
}

#[cold]
fn describe(payload: Box<dyn Any + Send>) -> Failure {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let text = text.or_else(|| payload.downcast_ref::<&str>().copied());
    let failure = format!("paceline panicked: {}", text.unwrap_or("no message"));
    // Dropping the payload can panic too.
    if let Err(second) = catch_unwind(AssertUnwindSafe(|| drop(payload))) {
        std::mem::forget(second);
    }
    Failure::new(PACELINE_ERROR_PANIC, failure)
}

#[cold]
fn record(failure: Failure) -> PacelineStatus {
    let (status, message) = *failure.0;
    let message = CString::new(message.replace('\0', "\\0")).unwrap_or_default();
    // A call from a destructor may come after the thread's storage is gone.
    let _ = LAST_ERROR.try_with(|last| last.replace(message));
    status
}

/// The message of this thread's last failed call, in UTF-8, or "" if there has been none. It is
/// valid until the thread's next failed call, or its end.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// The `PACELINE_REVISION` of the library. It serves any header whose own is no higher.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_revision() -> u32 {
    PACELINE_REVISION
}
