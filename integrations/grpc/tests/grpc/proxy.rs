//! A network that loses replies: it stands between clients and a server, and reads HTTP/2 frames.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::thread::spawn;

const DATA: u8 = 0;

/// What becomes of a frame with part of a reply. The server has done the call's work by then.
#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    Pass,
    /// The connection is closed instead.
    Cut,
    /// The connection stays open, and nothing more comes.
    Swallow,
}

type Judge = Box<dyn FnMut() -> Fate + Send>;

pub struct Proxy {
    pub address: SocketAddr,
    state: Arc<State>,
}

struct State {
    /// `None` once the proxy is dropped.
    server: Mutex<Option<SocketAddr>>,
    judge: Mutex<Judge>,
    lost: AtomicUsize,
}

impl Proxy {
    pub fn to(server: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let judge = Mutex::new(Box::new(|| Fate::Pass) as Judge);
        let state = Arc::new(State { server: Some(server).into(), judge, lost: 0.into() });
        let theirs = state.clone();
        spawn(move || {
            for client in listener.incoming().flatten() {
                let Some(server) = *theirs.server.lock().unwrap() else { return };
                let state = theirs.clone();
                spawn(move || {
                    let _ = TcpStream::connect(server).and_then(|it| state.relay(&client, &it));
                    let _ = client.shutdown(Shutdown::Both);
                });
            }
        });
        Self { address, state }
    }

    /// Sends new connections to another server: one that has restarted on a free port.
    pub fn redirect(&self, server: SocketAddr) {
        *self.state.server.lock().unwrap() = Some(server);
    }

    /// The fates of the next frames. Those after them pass.
    pub fn plan(&self, fates: impl IntoIterator<Item = Fate, IntoIter: Send + 'static>) {
        let mut fates = fates.into_iter();
        *self.state.judge.lock().unwrap() = Box::new(move || fates.next().unwrap_or(Fate::Pass));
    }

    pub fn lost(&self) -> usize {
        self.state.lost.load(SeqCst)
    }
}

impl State {
    fn relay(&self, mut client: &TcpStream, mut server: &TcpStream) -> io::Result<()> {
        client.set_nodelay(true).and(server.set_nodelay(true))?;
        let (mut from, mut to) = (client.try_clone()?, server.try_clone()?);
        spawn(move || {
            let _ = io::copy(&mut from, &mut to);
            let _ = to.shutdown(Shutdown::Both);
        });
        loop {
            let mut frame = vec![0; 9];
            server.read_exact(&mut frame)?;
            frame.resize(9 + u32::from_be_bytes([0, frame[0], frame[1], frame[2]]) as usize, 0);
            server.read_exact(&mut frame[9..])?;
            let fate = if frame[3] == DATA { self.judge.lock().unwrap()() } else { Fate::Pass };
            self.lost.fetch_add(usize::from(fate != Fate::Pass), SeqCst);
            match fate {
                Fate::Pass => client.write_all(&frame)?,
                Fate::Cut => return Ok(()),
                Fate::Swallow => return io::copy(&mut server, &mut io::sink()).map(drop),
            }
        }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        *self.state.server.lock().unwrap() = None;
        let _ = TcpStream::connect(self.address);
    }
}
