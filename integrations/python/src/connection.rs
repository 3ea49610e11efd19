//! What a client and an operator share: how they reach a server, and how Ctrl-C reaches them.

use std::ffi::OsString;
use std::sync::{Arc, Mutex, PoisonError};

use paceline_grpc::{Client, ClientBuilder};
use pyo3::prelude::*;

use crate::error::{Result, duration};

/// The fields of the Python class.
#[derive(FromPyObject)]
pub(crate) struct Connection {
    address: String,
    token: Option<String>,
    authority: Option<Vec<u8>>,
    insecure: bool,
    timeout: f64,
    retries: u32,
}

/// The exception that has interrupted a call, such as `KeyboardInterrupt`.
#[derive(Clone, Default)]
pub(crate) struct Interruption(Arc<Mutex<Option<PyErr>>>);

impl Connection {
    /// While a call waits, it runs Python's signal handlers and then `poll`. It ends if any raises.
    pub(crate) fn builder(self, poll: Option<Py<PyAny>>) -> Result<(ClientBuilder, Interruption)> {
        let interruption = Interruption::default();
        let (slot, poll) = (interruption.0.clone(), std::panic::AssertUnwindSafe(poll));
        let is_due = move || {
            let raised = Python::attach(|py| {
                py.check_signals()?;
                poll.iter().try_for_each(|poll| poll.call0(py).map(drop))
            });
            raised
                .map_err(|it| *slot.lock().unwrap_or_else(PoisonError::into_inner) = Some(it))
                .is_err()
        };
        let builder = Client::builder(self.address)
            .insecure(self.insecure)
            .timeout(duration("timeout", self.timeout)?)
            .retries(self.retries)
            .interrupt(is_due);
        let builder = self.token.into_iter().fold(builder, ClientBuilder::token);
        Ok((self.authority.into_iter().fold(builder, ClientBuilder::tls), interruption))
    }
}

impl Interruption {
    /// Makes `call` without the GIL.
    pub(crate) fn around<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce() -> paceline_grpc::Result<T> + Send,
    ) -> Result<T> {
        let answer = py.detach(call);
        let raised = self.0.lock().unwrap_or_else(PoisonError::into_inner).take();
        raised.map_or_else(|| Ok(answer?), |exception| Err(exception.into()))
    }
}

#[pyfunction]
pub(crate) fn server_main(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| paceline_grpc::server_main(arguments))
}
