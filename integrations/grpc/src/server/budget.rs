//! The limits on clients, on pushes and on the bytes that streams hold.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::limits::Limits;
use crate::error::{ErrorKind, Result};

/// Bytes are counted in these, since a semaphore hands out a `u32` at most.
const UNIT: u64 = 1024;
/// The connections that may steer, beside the clients.
const OPERATORS: usize = 8;

/// A share of one limit. Dropping it gives it back.
pub(super) type Share = OwnedSemaphorePermit;

pub(super) struct Budget {
    clients: Limit,
    operators: Limit,
    pushes: Limit,
    units: Limit,
    patience: Duration,
}

struct Limit {
    free: Arc<Semaphore>,
    most: usize,
}

impl Limit {
    fn new(most: usize) -> Self {
        Self { free: Arc::new(Semaphore::new(most)), most }
    }

    fn used(&self) -> usize {
        self.most - self.free.available_permits()
    }

    fn seat(&self, of: &str) -> Result<Share> {
        self.free.clone().try_acquire_owned().map_err(|_| busy(self.most as u64, of))
    }

    /// Waits in line, for `patience` at most.
    async fn take(&self, count: u32, patience: Duration) -> Option<Share> {
        if let Ok(share) = self.free.clone().try_acquire_many_owned(count) {
            return Some(share);
        }
        tokio::time::timeout(patience, self.free.clone().acquire_many_owned(count)).await.ok()?.ok()
    }
}

impl Budget {
    pub(super) fn new(limits: &Limits) -> Self {
        Self {
            clients: Limit::new(limits.max_clients),
            operators: Limit::new(OPERATORS),
            pushes: Limit::new(limits.max_pushes),
            units: Limit::new((limits.max_bytes_in_flight / UNIT) as usize),
            patience: limits.idle_timeout / 3,
        }
    }

    pub(super) fn clients(&self) -> usize {
        self.clients.used()
    }

    pub(super) fn bytes_in_flight(&self) -> u64 {
        self.units.used() as u64 * UNIT
    }

    pub(super) fn client(&self) -> Result<Share> {
        self.clients.seat("clients")
    }

    pub(super) fn operator(&self) -> Result<Share> {
        self.operators.seat("operators")
    }

    pub(super) async fn push(&self) -> Result<Share> {
        let share = self.pushes.take(1, self.patience).await;
        share.ok_or_else(|| busy(self.pushes.most as u64, "concurrent pushes"))
    }

    /// Room for bytes that a client sends.
    pub(super) async fn incoming(&self, bytes: usize) -> Result<Share> {
        let most = self.most_bytes();
        if bytes as u64 > most {
            return Err(ErrorKind::TooLarge.because(format!(
                "the request has {bytes} bytes, and the server's limit is {most} bytes in flight"
            )));
        }
        self.bytes(bytes).await
    }

    /// Room for `bytes`. More than the whole limit take all of it.
    pub(super) async fn bytes(&self, bytes: usize) -> Result<Share> {
        let units = (bytes as u64).min(self.most_bytes()).div_ceil(UNIT) as u32;
        let share = self.units.take(units, self.patience).await;
        share.ok_or_else(|| busy(self.most_bytes(), "bytes in flight"))
    }

    fn most_bytes(&self) -> u64 {
        self.units.most as u64 * UNIT
    }
}

pub(super) fn busy(most: u64, what: &str) -> crate::Error {
    ErrorKind::Busy.because(format!("the server is at its limit of {most} {what}"))
}
