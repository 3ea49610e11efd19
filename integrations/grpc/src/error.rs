//! The crate's error, and its form on the wire.

use std::{fmt, io};

use paceline::pod::PodError;
use paceline::shards::ShardsError;
use tonic::metadata::MetadataValue;
use tonic::{Code, Status};

/// The metadata key of a refusal's kind.
const REASON: &str = "paceline-reason";

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why something failed. Its text names the cause.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    /// Whether another attempt would fail in the same way, although its kind mostly passes.
    is_permanent: bool,
}

/// What kind of [`Error`] it is. Only after `Unreachable`, `Timeout`, `Expired` and `Interrupted`
/// may a call have had an effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting is outside its range, or needs another.
    Setting,
    /// The operating system refused an address, a thread or memory.
    Io,
    /// The connection could not be made, or broke, in one of the attempts.
    Unreachable,
    /// One of the attempts, or the wait for a batch, took too long.
    Timeout,
    /// The token is wrong or missing.
    Unauthenticated,
    /// The request is malformed, or does not fit the tensors.
    Invalid,
    /// A NaN or an infinity was given, or would result.
    NonFinite,
    /// The request can never fit the server's limits.
    TooLarge,
    /// One of the server's limits was reached, in every attempt.
    Busy,
    /// The server has no model yet.
    NotInitialized,
    /// The server has another model or plan.
    Mismatch,
    /// The gradient is older than its [`max_staleness`](crate::Push::max_staleness).
    Stale,
    /// The server has restarted, or gone back to a checkpoint, since the last pull. Pull again.
    Incarnation,
    /// Some of the keys are done, and others are not.
    KeyConflict,
    /// The run has stopped with an error.
    Stopped,
    /// The server is at fault, or its reply breaks the protocol.
    Internal,
    /// A push went unanswered, and its keys have since been issued to another client, so nobody
    /// can tell whether it applied.
    Expired,
    /// The client's [`interrupt`](crate::ClientBuilder::interrupt) ended the call.
    Interrupted,
}

/// The kinds that a server sends. The last stands for any other.
const WIRE: [(ErrorKind, &str, Code); 14] = [
    (ErrorKind::Unauthenticated, "unauthenticated", Code::Unauthenticated),
    (ErrorKind::Invalid, "invalid", Code::InvalidArgument),
    (ErrorKind::NonFinite, "non-finite", Code::InvalidArgument),
    (ErrorKind::TooLarge, "too-large", Code::OutOfRange),
    (ErrorKind::Busy, "busy", Code::ResourceExhausted),
    (ErrorKind::Timeout, "timeout", Code::DeadlineExceeded),
    (ErrorKind::NotInitialized, "not-initialized", Code::FailedPrecondition),
    (ErrorKind::Mismatch, "mismatch", Code::FailedPrecondition),
    (ErrorKind::Stale, "stale", Code::Aborted),
    (ErrorKind::Incarnation, "incarnation", Code::Aborted),
    (ErrorKind::KeyConflict, "key-conflict", Code::Aborted),
    (ErrorKind::Expired, "expired", Code::Aborted),
    (ErrorKind::Stopped, "stopped", Code::FailedPrecondition),
    (ErrorKind::Internal, "internal", Code::Internal),
];

/// A message travels in a header, which other clients limit to 8 KiB, and may quote a long name.
const MAX_MESSAGE_CHARS: usize = 512;

/// What plain `openssl req -x509` makes is a signer's certificate, and names no host.
const CERTIFICATE_RECIPE: &str = "The server must speak TLS, with a certificate that the client \
    trusts, that names the host, and that is not a signer's. This makes one (for a name, put \
    DNS:NAME in place of IP:ADDRESS): openssl req -x509 -newkey rsa:2048 -nodes -days 365 \
    -keyout key.pem -out cert.pem -subj /CN=paceline -addext subjectAltName=IP:ADDRESS \
    -addext basicConstraints=critical,CA:FALSE";

impl ErrorKind {
    pub(crate) fn because(self, message: impl fmt::Display) -> Error {
        Error { kind: self, message: message.to_string(), is_permanent: false }
    }

    /// An error that tells `action`, and every cause of `error`.
    pub(crate) fn caused(self, action: impl fmt::Display, error: &Cause) -> Error {
        let mut message = action.to_string();
        for cause in causes(error).map(|it| it.to_string()) {
            if !message.contains(&cause) {
                message = format!("{message}: {cause}");
            }
        }
        self.because(message)
    }
}

impl Error {
    /// Its kind.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether the same call may succeed later.
    pub(crate) fn is_passing(&self) -> bool {
        matches!(self.kind, ErrorKind::Unreachable | ErrorKind::Timeout | ErrorKind::Busy)
            && !self.is_permanent
    }

    pub(crate) fn into_status(self) -> Status {
        let (_, reason, code) =
            WIRE.into_iter().find(|it| it.0 == self.kind).unwrap_or(WIRE[WIRE.len() - 1]);
        let message: String = self.message.chars().take(MAX_MESSAGE_CHARS).collect();
        let mut status = Status::new(code, message);
        status.metadata_mut().insert(REASON, MetadataValue::from_static(reason));
        status
    }

    pub(crate) fn from_status(status: Status) -> Self {
        let kind = match (status.metadata().get(REASON), status.code()) {
            (Some(reason), _) => {
                WIRE.into_iter().find(|it| reason == it.1).map_or(ErrorKind::Internal, |it| it.0)
            }
            (None, Code::OutOfRange) => ErrorKind::TooLarge,
            (None, Code::Unauthenticated | Code::PermissionDenied) => ErrorKind::Unauthenticated,
            (None, Code::Unimplemented) => {
                return ErrorKind::Invalid.because("the server does not have this call");
            }
            (None, _) => ErrorKind::Unreachable,
        };
        match std::error::Error::source(&status) {
            Some(source) if is_failed_handshake(source) => {
                let error = kind.caused("the TLS handshake failed", source);
                let message = format!("{error}. {CERTIFICATE_RECIPE}");
                Self { kind, message, is_permanent: true }
            }
            Some(source) => kind.caused(status.message(), source),
            None => kind.because(status.message()),
        }
    }
}

type Cause = dyn std::error::Error + 'static;

fn causes(error: &Cause) -> impl Iterator<Item = &Cause> {
    std::iter::successors(Some(error), |it| it.source())
}

/// TLS reports a peer that it cannot accept as invalid data, which nothing else does while a
/// connection is being made.
fn is_failed_handshake(error: &Cause) -> bool {
    let is_invalid = |cause: &Cause| {
        cause.downcast_ref().is_some_and(|it: &io::Error| it.kind() == io::ErrorKind::InvalidData)
    };
    causes(error).skip_while(|it| !it.is::<tonic::ConnectError>()).any(is_invalid)
}

/// Refuses a setting unless it is `valid`.
pub(crate) fn require(
    valid: bool,
    name: &str,
    value: impl fmt::Debug,
    expected: &str,
) -> Result<()> {
    let refusal =
        || ErrorKind::Setting.because(format!("{name} is {value:?}, expected {expected}"));
    valid.then_some(()).ok_or_else(refusal)
}

impl From<paceline::Error> for Error {
    fn from(error: paceline::Error) -> Self {
        use paceline::Error::*;
        let kind = match &error {
            NonFinite { .. } | Overflow { .. } => ErrorKind::NonFinite,
            Stale { .. } => ErrorKind::Stale,
            Incarnation { .. } => ErrorKind::Incarnation,
            KeyConflict { .. } => ErrorKind::KeyConflict,
            RestoreMismatch { .. } | Shards(ShardsError::OtherBatches { .. }) => {
                ErrorKind::Mismatch
            }
            OutOfMemory { .. } => ErrorKind::Busy,
            Pod(PodError::ForeignLease) | Io { .. } | Checkpoint { .. } => ErrorKind::Internal,
            Pod(_) => ErrorKind::Stopped,
            _ => ErrorKind::Invalid,
        };
        kind.because(error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_reason_crosses_the_wire_as_the_proto_file_lists_it() {
        let proto = include_str!("../proto/paceline/v1/parameter_server.proto");
        for (kind, reason, code) in WIRE {
            let back = Error::from_status(kind.because("why").into_status());
            assert_eq!((back.kind(), back.to_string()), (kind, "why".into()));
            let row = proto.lines().find_map(|it| it.strip_prefix(&format!("//   {reason} ")));
            let listed = row.unwrap().split_whitespace().next().unwrap().replace('_', "");
            assert_eq!(listed, format!("{code:?}").to_uppercase());
        }
    }
}
