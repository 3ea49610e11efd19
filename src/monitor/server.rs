//! Serves `/metrics` from one thread that waits on no single client.

use std::collections::VecDeque;
use std::fmt;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, Weak};
use std::time::Duration;

use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Token, Waker};
use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;

use super::frame::Frame;
use super::handle::Monitor;
use crate::error::{Error, Result};
use crate::sync::{Background, CloseOnFork, Deadline};

const STOP: Token = Token(0);
/// Any event makes the thread try every socket, so they need no tokens of their own.
const SOCKET: Token = Token(1);
/// A further client displaces the oldest.
const MAX_CLIENTS: usize = 64;
const MAX_REQUEST_BYTES: usize = 16 << 10;
/// The time that a client has to ask and to read the answer.
const PATIENCE: Duration = Duration::from_secs(10);
/// How often the thread looks for overdue clients, and tries again what the system refused.
const TICK: Duration = Duration::from_secs(1);

/// Serves a monitor's metrics, and keeps it sampling. Dropping it closes the port and every
/// connection at once. A forked child has neither, and its drop leaves the parent serving.
#[must_use = "it stops serving when dropped"]
pub struct Server {
    address: SocketAddr,
    /// Before the waker, which must live until the thread has heard it.
    thread: Background,
    waker: Waker,
}

impl Monitor {
    /// The latest sample in Prometheus's text format, version 0.0.4, for a server of your own. It
    /// needs the feature `prometheus`.
    pub fn prometheus(&self) -> String {
        self.shared.export.text(self.shared.latest.load_full())
    }

    /// Serves the latest sample at `/metrics` on `address`, over plain HTTP, to anyone who can
    /// reach it. It needs the feature `prometheus`.
    ///
    /// ```
    /// use paceline::monitor::Monitor;
    /// use paceline::params::Store;
    ///
    /// let store = Store::builder().tensor("w", [2], [0.0; 2]).build()?;
    /// let server = Monitor::builder().store(&store).build()?.serve("127.0.0.1:0")?;
    /// println!("http://{}/metrics", server.address());
    /// # Ok::<(), paceline::Error>(())
    /// ```
    pub fn serve(&self, address: impl ToSocketAddrs + fmt::Debug) -> Result<Server> {
        self.shared.require_process()?;
        let listen = || {
            // A name is looked up first, since no thread can fork during the bind.
            let addresses = Vec::from_iter(address.to_socket_addrs()?);
            let mut listener = CloseOnFork::open(|| {
                let listener = std::net::TcpListener::bind(&addresses[..])?;
                listener.set_nonblocking(true).map(|()| TcpListener::from_std(listener))
            })?;
            let poll = Poll::new()?;
            poll.registry().register(&mut *listener, SOCKET, Interest::READABLE)?;
            Ok((listener.local_addr()?, Waker::new(poll.registry(), STOP)?, listener, poll))
        };
        let refused = |source| Error::io(format!("serve metrics on {address:?}"), source);
        let (address, waker, listener, poll) = listen().map_err(refused)?;
        let page = MetricsPage { monitor: self.clone(), frame: Weak::new(), text: Arc::default() };
        let thread = Background::spawn("metrics", move |control| {
            let mut host = Host { listener, poll, clients: VecDeque::new(), page };
            let (mut events, mut timeout) = (Events::with_capacity(2 * MAX_CLIENTS), TICK);
            while !control.stopping() {
                match host.poll.poll(&mut events, Some(timeout)) {
                    Ok(()) if events.iter().any(|event| event.token() == STOP) => return,
                    Err(error) if error.kind() != ErrorKind::Interrupted => {
                        log::error!(target: "paceline::monitor", "cannot serve metrics: {error}");
                        return;
                    }
                    _ => timeout = if host.turn() { Duration::ZERO } else { TICK },
                }
            }
        })?;
        Ok(Server { address, thread, waker })
    }
}

impl Server {
    /// Where it listens, with the port that the system chose if it was given 0.
    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // A forked child's waker still reaches its parent's thread.
        if self.thread.process().is_current() {
            // Should this fail, the thread stops at its next tick.
            let _ = self.waker.wake();
        }
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Server").field(&self.address).finish()
    }
}

struct Host {
    listener: CloseOnFork<TcpListener>,
    poll: Poll,
    /// Oldest first.
    clients: VecDeque<Client>,
    page: MetricsPage,
}

impl Host {
    /// Moves every client on as far as it goes, and says whether more may be waiting to connect.
    fn turn(&mut self) -> bool {
        // Accept only a few, so that no client is displaced before it has had some turns.
        let more = (0..MAX_CLIENTS / 8).all(|_| self.accept().is_ok());
        self.clients.retain_mut(|client| {
            let unfinished = client.advance(&mut self.page).is_err_and(|error| {
                matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
            });
            unfinished && !client.deadline.passed()
        });
        more
    }

    fn accept(&mut self) -> io::Result<()> {
        let mut stream = CloseOnFork::open(|| Ok(self.listener.accept()?.0))?;
        let interests = Interest::READABLE | Interest::WRITABLE;
        self.poll.registry().register(&mut *stream, SOCKET, interests)?;
        stream.set_nodelay(true)?;
        if self.clients.len() == MAX_CLIENTS {
            self.clients.pop_front();
        }
        let deadline = Deadline::after(PATIENCE);
        self.clients.push_back(Client { stream, deadline, request: Vec::new(), answer: None });
        Ok(())
    }
}

/// The text of the latest frame. It is written once a frame, however many ask.
struct MetricsPage {
    monitor: Monitor,
    frame: Weak<Frame>,
    text: Arc<str>,
}

impl MetricsPage {
    fn text(&mut self) -> Arc<str> {
        let frame = self.monitor.shared.latest.load_full();
        if self.frame.as_ptr() != Arc::as_ptr(&frame) {
            self.frame = Arc::downgrade(&frame);
            self.text = self.monitor.shared.export.text(frame).into();
        }
        self.text.clone()
    }
}

struct Client {
    stream: CloseOnFork<TcpStream>,
    deadline: Deadline,
    request: Vec<u8>,
    answer: Option<Answer>,
}

/// The head and the body, each with how much of it has been sent.
type Answer = [(Arc<str>, usize); 2];

impl Client {
    /// Reads and writes until the exchange is over, or the socket fails or would block.
    fn advance(&mut self, page: &mut MetricsPage) -> io::Result<()> {
        while self.answer.is_none() {
            let mut chunk = [0; 4096];
            match self.stream.read(&mut chunk)? {
                0 => return Ok(()),
                read => self.request.extend(&chunk[..read]),
            }
            self.answer = answer(&self.request, page);
        }
        for (text, sent) in self.answer.iter_mut().flatten() {
            while *sent < text.len() {
                match self.stream.write(&text.as_bytes()[*sent..])? {
                    0 => return Ok(()),
                    written => *sent += written,
                }
            }
        }
        Ok(())
    }
}

/// The path in a request's target, which may be a whole URL (RFC 9112, 3.2.2).
fn path_of(target: &str) -> &str {
    let target = target.split_once('?').map_or(target, |(before, _)| before);
    match target.split_once("://") {
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("http") => {
            rest.find('/').map_or("/", |start| &rest[start..])
        }
        _ => target,
    }
}

/// The answer to what has come of a request, or `None` if more must come.
fn answer(bytes: &[u8], page: &mut MetricsPage) -> Option<Answer> {
    let mut headers = [httparse::EMPTY_HEADER; 100];
    let mut request = httparse::Request::new(&mut headers);
    let parsed = request.parse(bytes);
    let path = request.path.map(path_of);
    let refusal = match parsed {
        Ok(httparse::Status::Partial) if bytes.len() < MAX_REQUEST_BYTES => return None,
        Ok(httparse::Status::Partial) => Some("431 Request Header Fields Too Large"),
        Err(_) => Some("400 Bad Request"),
        _ if path != Some("/metrics") => Some("404 Not Found"),
        _ if !matches!(request.method, Some("GET" | "HEAD")) => Some("405 Method Not Allowed"),
        _ => None,
    };
    let body = refusal.map_or_else(|| page.text(), |_| "expected GET /metrics\n".into());
    let head = format!(
        "HTTP/1.1 {}\r\nContent-Type: {CONTENT_TYPE}\r\nContent-Length: {}\r\n\
         Allow: GET, HEAD\r\nConnection: close\r\n\r\n",
        refusal.unwrap_or("200 OK"),
        body.len(),
    );
    let skipped = if request.method == Some("HEAD") { body.len() } else { 0 };
    Some([(head.into(), 0), (body, skipped)])
}
