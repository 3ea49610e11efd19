//! The library's errors as the exceptions of `paceline._errors`.

use std::time::Duration;

use paceline::Error;
use pyo3::prelude::*;

pub(crate) type Result<T> = std::result::Result<T, Exception>;

/// What `?` makes of either kind of error. Making one needs no GIL.
#[derive(Debug)]
pub(crate) enum Exception {
    Python(PyErr),
    Named { class: &'static str, message: String },
}

pub(crate) fn invalid(message: impl Into<String>) -> Exception {
    Exception::Named { class: "InvalidError", message: message.into() }
}

pub(crate) fn duration(name: &str, seconds: f64) -> Result<Duration> {
    Duration::try_from_secs_f64(seconds)
        .map_err(|_| invalid(format!("{name} is {seconds}, expected finite seconds from 0 up")))
}

/// The value that `name` has among `choices`.
pub(crate) fn choose<T: Copy>(setting: &str, name: &str, choices: &[(&str, T)]) -> Result<T> {
    let found = choices.iter().find(|choice| choice.0.eq_ignore_ascii_case(name));
    found.map(|choice| choice.1).ok_or_else(|| {
        let names = Vec::from_iter(choices.iter().map(|choice| choice.0));
        invalid(format!("{setting} is {name:?}, expected one of {names:?}"))
    })
}

impl From<Error> for Exception {
    fn from(error: Error) -> Self {
        let class = match error {
            Error::UnknownTensor { .. } => "UnknownTensorError",
            Error::NonFinite { .. } | Error::Overflow { .. } => "NonFiniteError",
            Error::Stale { .. } | Error::Incarnation { .. } => "StaleError",
            Error::Checkpoint { .. }
            | Error::MissingSection { .. }
            | Error::RestoreMismatch { .. }
            | Error::OptimizerChanged { .. } => "CheckpointError",
            Error::Timeout { .. } => "WaitTimeoutError",
            Error::OutOfMemory { .. } => "OutOfMemoryError",
            Error::Io { .. } => "IoError",
            Error::Pod(_) => "PodError",
            Error::Publish { .. } => "PublishError",
            Error::Setting { .. }
            | Error::DuplicateName { .. }
            | Error::Length { .. }
            | Error::Frozen { .. }
            | Error::NotFloat { .. }
            | Error::NotInteger { .. }
            | Error::Shards(_) => "InvalidError",
            _ => "Error",
        };
        Self::Named { class, message: error.to_string() }
    }
}

impl From<paceline_grpc::Error> for Exception {
    fn from(error: paceline_grpc::Error) -> Self {
        use paceline_grpc::ErrorKind::*;
        let class = match error.kind() {
            Setting | Invalid | TooLarge | Mismatch | KeyConflict => "InvalidError",
            NonFinite => "NonFiniteError",
            Stale | Incarnation => "StaleError",
            Timeout => "WaitTimeoutError",
            Io => "IoError",
            Stopped => "PodError",
            _ => "ServerError",
        };
        Self::Named { class, message: error.to_string() }
    }
}

impl From<PyErr> for Exception {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<Exception> for PyErr {
    fn from(exception: Exception) -> Self {
        match exception {
            Exception::Python(error) => error,
            Exception::Named { class, message } => Python::attach(|py| {
                let class = py.import("paceline._errors").and_then(|it| it.getattr(class));
                class.and_then(|it| it.call1((message,))).map_or_else(|it| it, Self::from_value)
            }),
        }
    }
}
