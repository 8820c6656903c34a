//! A loopback proxy that holds back all traffic while it is closed, and loses none of it.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};

use super::eventually;

pub(crate) struct Gate {
    pub port: u16,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    opened: Condvar,
}

#[derive(Default)]
struct State {
    is_closed: bool,
    has_held: bool,
}

impl Gate {
    /// It starts open.
    pub(crate) fn to(upstream: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let gate = Self { port: listener.local_addr().unwrap().port(), shared: Arc::default() };
        let shared = Arc::clone(&gate.shared);
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                if let Ok(server) = TcpStream::connect(("127.0.0.1", upstream)) {
                    forward(&client, &server, Arc::clone(&shared));
                    forward(&server, &client, Arc::clone(&shared));
                }
            }
        });
        gate
    }

    pub(crate) fn close(&self) {
        self.shared.state.lock().unwrap().is_closed = true;
    }

    pub(crate) fn open(&self) {
        self.shared.state.lock().unwrap().is_closed = false;
        self.shared.opened.notify_all();
    }

    pub(crate) fn await_held(&self) {
        eventually("traffic at the gate", || self.shared.state.lock().unwrap().has_held.then_some(()));
    }
}

fn forward(from: &TcpStream, to: &TcpStream, shared: Arc<Shared>) {
    let mut from = from.try_clone().unwrap();
    let mut to = to.try_clone().unwrap();
    to.set_nodelay(true).unwrap();
    std::thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(size @ 1..) = from.read(&mut buffer) {
            let mut state = shared.state.lock().unwrap();
            state.has_held |= state.is_closed;
            drop(shared.opened.wait_while(state, |state| state.is_closed).unwrap());
            if to.write_all(&buffer[..size]).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    });
}
