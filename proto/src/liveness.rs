//! Tells a slow link from a dead one. A link is alive for as long as bytes arrive on it, however late its answers are.
//!
//! Nothing here waits for an answer. Each end of an agent's session sends a *heartbeat* when it has had nothing else to
//! say for the *keep-alive interval*, and each end closes the connection when no byte has arrived for too long.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::task::AtomicWaker;
use futures::{Stream, StreamExt, stream};
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep, sleep, timeout};
use tonic::transport::server::Connected;

pub const DEFAULT_KEEP_ALIVE: Duration = Duration::from_secs(10);
pub const SHORTEST_KEEP_ALIVE: Duration = Duration::from_secs(1);
pub const LONGEST_KEEP_ALIVE: Duration = Duration::from_hours(1);
/// A heartbeat may be this late, as it is after lost packets or behind a full queue.
const GRACE: Duration = Duration::from_secs(18);

/// Says how often the other end of one connection promises to send something. Until that is set, it may stay silent.
#[derive(Clone, Default)]
pub struct Liveness(Arc<Expectation>);

#[derive(Default)]
struct Expectation {
    longest_silence: OnceLock<Duration>,
    /// Wakes the connection's task, which may be waiting without a deadline.
    waker: AtomicWaker,
}

impl Liveness {
    /// Lets the connection fail when it has been silent for clearly longer than `keep_alive`. Only the first call counts.
    pub fn expect_bytes_every(&self, keep_alive: Duration) {
        self.0.longest_silence.get_or_init(|| keep_alive + GRACE);
        self.0.waker.wake();
    }
}

/// A TCP connection whose reads and writes fail once it has been silent for longer than its [`Liveness`] allows.
pub struct WatchedSocket {
    socket: TcpStream,
    liveness: Liveness,
    last_heard: Instant,
    /// This is made when the first limit on silence is seen.
    alarm: Option<Pin<Box<Sleep>>>,
}

/// What the server's methods can learn about the connection of a call.
#[derive(Clone)]
pub struct SocketInfo {
    pub address: Option<SocketAddr>,
    pub liveness: Liveness,
}

impl WatchedSocket {
    pub(crate) fn new(socket: TcpStream) -> Self {
        Self { socket, liveness: Liveness::default(), last_heard: Instant::now(), alarm: None }
    }

    pub(crate) fn liveness(&self) -> &Liveness {
        &self.liveness
    }

    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.socket.peer_addr()
    }

    /// Passes on what a read or a write has returned, unless it has to wait on a link that is dead.
    fn unless_dead<T>(
        &mut self,
        polled: Poll<io::Result<T>>,
        context: &mut Context<'_>,
    ) -> Poll<io::Result<T>> {
        if polled.is_ready() {
            return polled;
        }
        self.liveness.0.waker.register(context.waker());
        let Some(&limit) = self.liveness.0.longest_silence.get() else { return Poll::Pending };
        let alarm = self.alarm.get_or_insert_with(|| {
            // Heartbeats take the place of the kernel's probes, which would only add traffic. Failing to stop them is harmless.
            let _ = SockRef::from(&self.socket).set_keepalive(false);
            Box::pin(sleep(limit))
        });
        alarm.as_mut().reset(self.last_heard + limit);
        ready!(alarm.as_mut().poll(context));
        // A process that was frozen or starved may see its alarm before it sees the bytes that have come meanwhile.
        let mut first_byte = [std::mem::MaybeUninit::uninit()];
        if SockRef::from(&self.socket).peek(&mut first_byte).is_ok() {
            self.last_heard = Instant::now();
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let reason = format!("nothing has arrived for {} seconds", limit.as_secs());
        Poll::Ready(Err(io::Error::new(io::ErrorKind::TimedOut, reason)))
    }
}

impl AsyncRead for WatchedSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let polled = Pin::new(&mut self.socket).poll_read(context, buffer);
        if polled.is_ready() {
            self.last_heard = Instant::now();
        }
        self.unless_dead(polled, context)
    }
}

impl AsyncWrite for WatchedSocket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let polled = Pin::new(&mut self.socket).poll_write(context, bytes);
        self.unless_dead(polled, context)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let polled = Pin::new(&mut self.socket).poll_write_vectored(context, slices);
        self.unless_dead(polled, context)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}

impl Connected for WatchedSocket {
    type ConnectInfo = SocketInfo;

    fn connect_info(&self) -> SocketInfo {
        SocketInfo { address: self.peer_addr().ok(), liveness: self.liveness.clone() }
    }
}

/// Passes `messages` on, and adds `heartbeat` whenever there has been none for `keep_alive`.
pub fn with_heartbeats<T: Clone>(
    messages: impl Stream<Item = T> + Unpin,
    keep_alive: Duration,
    heartbeat: T,
) -> impl Stream<Item = T> {
    stream::unfold((messages, heartbeat), move |(mut messages, heartbeat)| async move {
        let next = match timeout(keep_alive, messages.next()).await {
            Ok(message) => message?,
            Err(_) => heartbeat.clone(),
        };
        Some((next, (messages, heartbeat)))
    })
}
