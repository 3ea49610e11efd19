//! Accepting connections, and closing those that never become clients.
//!
//! A connection becomes a client with its first call that has the token, if the limit on clients
//! leaves room. Until then it is a stranger: it can be told why it is refused, and can ask for the
//! server's health, but it is closed after the idle timeout, or sooner to make room.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, Semaphore, mpsc};
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::server::Connected;

use super::budget::Share;
use super::limits::Limits;

/// The connections that may be open beyond the limit on clients. A further one takes the place of
/// the oldest stranger, so that silent connections cannot keep clients out.
const STRANGERS: usize = 256;
/// How long it waits for that place. The stranger may have become a client at the last moment.
const HANDOVER: Duration = Duration::from_secs(1);

/// What the calls of a connection know of it.
#[derive(Clone, Default)]
pub(super) struct Caller {
    pub(super) seats: Arc<Seats>,
    pub(super) presence: Presence,
}

/// A connection's places among the clients and among the operators, once it has them.
#[derive(Default)]
pub(super) struct Seats {
    pub(super) client: OnceLock<Share>,
    pub(super) operator: OnceLock<Share>,
}

/// How a connection has ended, if it has. It can be kept without keeping a seat.
pub(super) type Presence = Arc<OnceLock<Departure>>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Departure {
    /// By either end. The client may well connect again.
    Closed,
    /// Its host has stopped answering.
    Vanished,
}

impl Seats {
    fn are_empty(&self) -> bool {
        self.client.get().is_none() && self.operator.get().is_none()
    }
}

pub(super) struct Connection {
    stream: TcpStream,
    caller: Caller,
    /// Ends when a stranger must go, and is `None` from then on.
    welcome: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
    _open: Share,
}

/// The connections that are open, with the strangers among them from the oldest on.
struct Lobby {
    open: Arc<Semaphore>,
    strangers: VecDeque<(Weak<Seats>, Arc<Notify>)>,
    idle: Duration,
}

impl Lobby {
    async fn admit(&mut self, stream: TcpStream) -> Option<Connection> {
        tune(&stream, self.idle).ok()?;
        self.strangers.retain(|(seats, _)| seats.upgrade().is_some_and(|it| it.are_empty()));
        if self.open.available_permits() == 0 {
            self.strangers.pop_front()?.1.notify_one();
        }
        let _open = timeout(HANDOVER, self.open.clone().acquire_owned()).await.ok()?.ok()?;
        let (caller, dismissal, idle) = (Caller::default(), Arc::new(Notify::new()), self.idle);
        self.strangers.push_back((Arc::downgrade(&caller.seats), dismissal.clone()));
        let welcome = async move { _ = timeout(idle, dismissal.notified()).await };
        Some(Connection { stream, caller, welcome: Some(Box::pin(welcome)), _open })
    }
}

/// The connections of `listener`, which is closed when the stream is dropped.
pub(super) fn accept(
    listener: TcpListener,
    limits: &Limits,
) -> ReceiverStream<io::Result<Connection>> {
    let open = Arc::new(Semaphore::new(limits.max_clients + STRANGERS));
    let mut lobby = Lobby { open, strangers: VecDeque::new(), idle: limits.idle_timeout };
    let (sender, receiver) = mpsc::channel(1);
    tokio::spawn(async move {
        loop {
            let accepted = tokio::select! {
                accepted = listener.accept() => accepted,
                () = sender.closed() => return,
            };
            let Ok((stream, _)) = accepted else {
                // Mostly a lack of file descriptors, which trying again at once would not mend.
                sleep(Duration::from_millis(50)).await;
                continue;
            };
            if let Some(connection) = lobby.admit(stream).await {
                let _ = sender.send(Ok(connection)).await;
            }
        }
    });
    receiver.into()
}

/// Has the kernel probe a quiet connection, and give up on a host that acknowledges nothing for half
/// of `idle`, which it notices by two thirds. HTTP/2 pings would go unanswered by a client that is
/// busy computing.
fn tune(stream: &TcpStream, idle: Duration) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let (socket, interval) = (SockRef::from(stream), (idle / 6).max(Duration::from_secs(1)));
    // Without this, only a connection with nothing left to send would be given up in time.
    #[cfg(target_os = "linux")]
    socket.set_tcp_user_timeout(Some(3 * interval))?;
    let probes = TcpKeepalive::new().with_time(interval).with_interval(interval).with_retries(2);
    socket.set_tcp_keepalive(&probes)
}

impl Connection {
    /// Does `poll` on the stream, unless this is a stranger whose time is up.
    fn poll<T>(
        &mut self,
        context: &mut Context<'_>,
        poll: impl FnOnce(Pin<&mut TcpStream>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        use io::ErrorKind::{HostUnreachable, NetworkUnreachable, TimedOut};
        if self.caller.seats.are_empty() {
            self.welcome.take_if(|welcome| welcome.as_mut().poll(context).is_ready());
            self.welcome.as_ref().ok_or(TimedOut)?;
        }
        poll(Pin::new(&mut self.stream), context).map_err(|error| {
            if matches!(error.kind(), TimedOut | HostUnreachable | NetworkUnreachable) {
                let _ = self.caller.presence.set(Departure::Vanished);
            }
            error
        })
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let _ = self.caller.presence.set(Departure::Closed);
    }
}

impl Connected for Connection {
    type ConnectInfo = Caller;

    fn connect_info(&self) -> Caller {
        self.caller.clone()
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll(context, |stream, context| stream.poll_read(context, buffer))
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll(context, |stream, context| stream.poll_write(context, bytes))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll(context, |stream, context| stream.poll_write_vectored(context, slices))
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
