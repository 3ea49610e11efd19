//! What clients are held to.

use std::time::Duration;

use crate::token::Token;

#[derive(Clone, Debug)]
pub(super) struct Limits {
    pub(super) token: Option<Token>,
    pub(super) steering_token: Option<Token>,
    pub(super) max_message_bytes: usize,
    pub(super) max_bytes_in_flight: u64,
    pub(super) max_pushes: usize,
    pub(super) max_clients: usize,
    pub(super) idle_timeout: Duration,
}
