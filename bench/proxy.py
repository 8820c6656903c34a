"""A TCP proxy on loopback that counts bytes, and can stand for a slow, distant or failing link.

It ends TCP on both sides. So a protocol's own windows and round trips show, but not TCP's slow start.
"""

import math
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

CHUNK = 64 * 1024
# Like a router's queue: it keeps the line busy while the proxy waits for a core.
QUEUE_SECONDS = 0.05


@dataclass
class Line:
    """One direction, which all connections share."""

    bytes_per_second: float
    delay: float
    # What has arrived at the far end.
    carried: int = 0
    free_at: float = 0
    alarm: tuple[float, Callable[[], None]] | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)

    def book(self, size: int) -> float:
        """Gives the time at which the last of these bytes has left."""
        with self.lock:
            self.free_at = max(self.free_at, time.monotonic()) + size / self.bytes_per_second
            return self.free_at

    def after(self, size: float, action: Callable[[], None]) -> None:
        """Acts once, as soon as this many more bytes have arrived."""
        with self.lock:
            self.alarm = (self.carried + size, action)

    def count(self, size: int) -> None:
        with self.lock:
            self.carried += size
            if self.alarm and self.carried >= self.alarm[0]:
                self.alarm[1]()
                self.alarm = None


@dataclass(eq=False)
class Connection:
    client: socket.socket
    server: socket.socket
    # Nothing more is read or delivered.
    is_dead: bool = False
    is_cut: threading.Event = field(default_factory=threading.Event)

    def cut(self) -> None:
        self.is_dead = True
        self.is_cut.set()
        for end in [self.client, self.server]:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def carry(self, sender: socket.socket, receiver: socket.socket, line: Line) -> None:
        under_way: queue.Queue[tuple[float, bytes] | None] = queue.Queue(1024)

        def deliver() -> None:
            for due, chunk in iter(under_way.get, None):
                sleep_until(due)
                # If the receiver is gone, the other direction tells the sender.
                with suppress(OSError):
                    if not self.is_dead:
                        receiver.sendall(chunk)
                        line.count(len(chunk))

        delivery = threading.Thread(target=deliver, daemon=True)
        delivery.start()
        with suppress(OSError):
            while not self.is_dead and (chunk := sender.recv(CHUNK)):
                left = line.book(len(chunk))
                under_way.put((left + line.delay, chunk))
                sleep_until(left - QUEUE_SECONDS)
        under_way.put(None)
        delivery.join()
        if self.is_dead:
            # A silent link does not even pass on that one side has hung up.
            self.is_cut.wait()
        with suppress(OSError):
            receiver.shutdown(socket.SHUT_WR)


class Proxy:
    def __init__(self, port: int, bytes_per_second: float, round_trip: float) -> None:
        self.port = port
        self.to_server = Line(bytes_per_second, round_trip / 2)
        self.to_client = Line(bytes_per_second, round_trip / 2)
        # When each client connected, by `time.monotonic`.
        self.dials: list[float] = []
        self.connections: set[Connection] = set()
        self.is_up = threading.Event()
        self.is_up.set()

    def carried(self) -> int:
        return self.to_server.carried + self.to_client.carried

    def cut(self) -> None:
        """Closes every connection, and loses what is under way. New connections work."""
        for connection in self.connections.copy():
            connection.cut()
        self.is_up.set()

    def silence(self) -> None:
        """Until the next cut, all sockets stay open and nothing passes, also on new connections."""
        self.is_up.clear()
        for connection in self.connections.copy():
            connection.is_dead = True

    def serve(self, client: socket.socket, port: int) -> None:
        self.dials.append(time.monotonic())
        self.is_up.wait()
        with client, suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)) as server:
            for end in [client, server]:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection = Connection(client, server)
            self.connections.add(connection)
            back = (server, client, self.to_client)
            answers = threading.Thread(target=connection.carry, args=back, daemon=True)
            answers.start()
            connection.carry(client, server, self.to_server)
            answers.join()
            self.connections.remove(connection)


def sleep_until(moment: float) -> None:
    if (rest := moment - time.monotonic()) > 0:
        time.sleep(rest)


@contextmanager
def before(port: int, bytes_per_second: float = math.inf, round_trip: float = 0) -> Iterator[Proxy]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        link = Proxy(listener.getsockname()[1], bytes_per_second, round_trip)

        def accept() -> None:
            with suppress(OSError):
                while True:
                    client, _ = listener.accept()
                    threading.Thread(target=link.serve, args=(client, port), daemon=True).start()

        threading.Thread(target=accept, daemon=True).start()
        try:
            yield link
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            link.cut()
