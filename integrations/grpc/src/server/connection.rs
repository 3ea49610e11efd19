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
use super::builder::Limits;

/// The connections that may be open beyond the limit on clients. A further one takes the place of
/// the oldest stranger, so that silent connections cannot keep clients out.
const STRANGERS: usize = 256;
/// How long it waits for that place. The stranger may have become a client at the last moment.
const HANDOVER: Duration = Duration::from_secs(1);

/// A connection's place among the clients, once it has one.
#[derive(Clone, Default)]
pub(super) struct Seat(pub(super) Arc<OnceLock<Share>>);

pub(super) struct Connection {
    stream: TcpStream,
    seat: Seat,
    /// Ends when a stranger must go, and is `None` from then on.
    welcome: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
    _open: Share,
}

/// The connections that are open, with the strangers among them from the oldest on.
struct Lobby {
    open: Arc<Semaphore>,
    strangers: VecDeque<(Weak<OnceLock<Share>>, Arc<Notify>)>,
    idle: Duration,
}

impl Lobby {
    async fn admit(&mut self, stream: TcpStream) -> Option<Connection> {
        tune(&stream).ok()?;
        self.strangers.retain(|(seat, _)| seat.upgrade().is_some_and(|it| it.get().is_none()));
        if self.open.available_permits() == 0 {
            self.strangers.pop_front()?.1.notify_one();
        }
        let _open = timeout(HANDOVER, self.open.clone().acquire_owned()).await.ok()?.ok()?;
        let (seat, dismissal, idle) = (Seat::default(), Arc::new(Notify::new()), self.idle);
        self.strangers.push_back((Arc::downgrade(&seat.0), dismissal.clone()));
        let welcome = async move { _ = timeout(idle, dismissal.notified()).await };
        Some(Connection { stream, seat, welcome: Some(Box::pin(welcome)), _open })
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

/// The kernel's probes free the seat of a machine that has vanished. HTTP/2 pings would go
/// unanswered by a client that is busy computing.
fn tune(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    SockRef::from(stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(60)))
}

impl Connection {
    /// The stream, unless this is a stranger whose time is up.
    fn stream(&mut self, context: &mut Context<'_>) -> io::Result<Pin<&mut TcpStream>> {
        if self.seat.0.get().is_none() {
            self.welcome.take_if(|welcome| welcome.as_mut().poll(context).is_ready());
            self.welcome.as_ref().ok_or(io::ErrorKind::TimedOut)?;
        }
        Ok(Pin::new(&mut self.stream))
    }
}

impl Connected for Connection {
    type ConnectInfo = Seat;

    fn connect_info(&self) -> Seat {
        self.seat.clone()
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.stream(context)?.poll_read(context, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.stream(context)?.poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.stream(context)?.poll_write_vectored(context, slices)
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
