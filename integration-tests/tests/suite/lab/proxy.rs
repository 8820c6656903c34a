//! A loopback proxy that breaks a link at a chosen moment, once.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};

use super::eventually;

#[derive(Clone, Copy)]
pub(crate) enum Trap {
    /// Stops forwarding when one connection has sent this many bytes.
    AfterBytes(usize),
    /// Stops forwarding when one connection has received this many bytes.
    AfterReceiving(usize),
    /// Lets a load's COMMIT reach PostgreSQL, and keeps its answer.
    AfterCommit,
    /// Answers every HTTP request that holds this text with an error.
    Refusing(&'static str),
}

pub(crate) struct Proxy {
    pub port: u16,
    state: Arc<State>,
}

#[derive(Default)]
struct State {
    sprung: AtomicBool,
    carried: AtomicUsize,
    /// The sockets of the trapped connection, kept open and silent.
    caught: Mutex<Vec<TcpStream>>,
}

impl Proxy {
    pub(crate) fn to(upstream: u16, trap: Trap) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { port: listener.local_addr().unwrap().port(), state: Arc::default() };
        let state = Arc::clone(&proxy.state);
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                if let Ok(server) = TcpStream::connect(("127.0.0.1", upstream)) {
                    relay(client, server, trap, Arc::clone(&state));
                }
            }
        });
        proxy
    }

    /// Waits for the trap, and so proves that the fault happened.
    pub(crate) fn await_caught(&self) {
        eventually("the proxy's trap", || (!self.state.caught.lock().unwrap().is_empty()).then_some(()));
    }

    /// The bytes that it has passed on, in both directions.
    pub(crate) fn carried(&self) -> usize {
        self.state.carried.load(SeqCst)
    }

    pub(crate) fn cut(&self) {
        self.await_caught();
        self.state.caught.lock().unwrap().drain(..).for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
    }
}

fn relay(client: TcpStream, server: TcpStream, trap: Trap, state: Arc<State>) {
    let committing = Arc::new(AtomicBool::new(false));
    let (has_committed, shared) = (Arc::clone(&committing), Arc::clone(&state));
    let downstream = Arc::clone(&state);
    let mut received = 0;
    pump(&server, &client, Arc::clone(&state), move |bytes| {
        received += bytes.len();
        match trap {
            Trap::AfterReceiving(limit) => received > limit && !downstream.sprung.swap(true, SeqCst),
            _ => has_committed.load(SeqCst),
        }
    });
    let (mut sent, mut loaded, mut answers) = (0, false, client.try_clone().unwrap());
    pump(&client, &server, state, move |bytes| {
        let holds = |text: &[u8]| bytes.windows(text.len()).any(|window| window == text);
        sent += bytes.len();
        match trap {
            Trap::AfterBytes(limit) => sent > limit && !shared.sprung.swap(true, SeqCst),
            Trap::AfterReceiving(_) => false,
            Trap::Refusing(text) => {
                let refusal = b"HTTP/1.1 400 Bad Request\r\nconnection: close\r\ncontent-length: 0\r\n\r\n";
                holds(text.as_bytes()) && answers.write_all(refusal).is_ok()
            }
            Trap::AfterCommit => {
                loaded |= holds(b"FROM STDIN");
                committing
                    .fetch_or(loaded && holds(b"COMMIT\0") && !shared.sprung.swap(true, SeqCst), SeqCst);
                false
            }
        }
    });
}

/// Copies until the end, or until `catches` says to keep what was read.
fn pump(
    from: &TcpStream,
    to: &TcpStream,
    state: Arc<State>,
    mut catches: impl FnMut(&[u8]) -> bool + Send + 'static,
) {
    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
    to.set_nodelay(true).unwrap();
    std::thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(size @ 1..) = from.read(&mut buffer) {
            if catches(&buffer[..size]) {
                return state.caught.lock().unwrap().extend([from, to]);
            }
            if to.write_all(&buffer[..size]).is_err() {
                break;
            }
            state.carried.fetch_add(size, SeqCst);
        }
        let _ = to.shutdown(Shutdown::Both);
    });
}
