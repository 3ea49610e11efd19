//! Accepting connections, and closing those that never become clients.
//!
//! A connection becomes a client with its first call that has the token, if the limit on clients
//! leaves room. Until then it is a stranger: it can be told why it is refused, and can ask for the
//! server's health, but it is closed after the idle timeout.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{Sleep, sleep};
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::server::Connected;

use super::budget::Share;
use super::builder::Limits;

/// The connections that may be open beyond the limit on clients. Further ones are closed at once.
const STRANGERS: usize = 256;

/// A connection's place among the clients, once it has one.
#[derive(Clone, Default)]
pub(super) struct Seat(pub(super) Arc<OnceLock<Share>>);

pub(super) struct Connection {
    stream: TcpStream,
    seat: Seat,
    welcome: Pin<Box<Sleep>>,
    _open: Share,
}

/// The connections of `listener`, which is closed when the stream is dropped.
pub(super) fn accept(
    listener: TcpListener,
    limits: &Limits,
) -> ReceiverStream<io::Result<Connection>> {
    let (open, idle) =
        (Arc::new(Semaphore::new(limits.max_clients + STRANGERS)), limits.idle_timeout);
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
            if let (Ok(_open), Ok(())) = (open.clone().try_acquire_owned(), tune(&stream)) {
                let (seat, welcome) = (Seat::default(), Box::pin(sleep(idle)));
                let _ = sender.send(Ok(Connection { stream, seat, welcome, _open })).await;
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
        if self.seat.0.get().is_none() && self.welcome.as_mut().poll(context).is_ready() {
            return Err(io::ErrorKind::TimedOut.into());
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
