"""The yardstick for a thin link: a plain socket that resumes at the receiver's byte after each break."""

import os
import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import thin_link

OFFSET = struct.Struct("!Q")


@dataclass
class Passage:
    """What it took to get some bytes across a link."""

    seconds: float
    # IP bytes in both directions.
    carried: int


class Stream:
    def __init__(self, size: int) -> None:
        self.data = os.urandom(size)
        self.received = bytearray()
        self.first_sent_at: float | None = None
        self.last_received_at = 0.0
        self.is_complete = threading.Event()

    def send(self, connection: socket.socket) -> None:
        [offset] = OFFSET.unpack(connection.recv(OFFSET.size, socket.MSG_WAITALL))
        self.first_sent_at = self.first_sent_at or time.monotonic()
        connection.sendall(memoryview(self.data)[offset:])
        # This waits for the receiver to hang up, or for a break.
        connection.recv(1)

    def receive(self, connection: socket.socket) -> None:
        connection.sendall(OFFSET.pack(len(self.received)))
        while chunk := connection.recv(1 << 16):
            self.received += chunk
            if len(self.received) >= len(self.data):
                self.last_received_at = time.monotonic()
                self.is_complete.set()
                return

    def repeat(self, connect: Callable[[], socket.socket], work: Callable[[socket.socket], None]) -> None:
        while not self.is_complete.is_set():
            with suppress(ConnectionError, struct.error), connect() as connection:
                work(connection)


def carry(shape: thin_link.Shape, is_up: bool, size: int, reset_every: float | None) -> Passage:
    """The site dials, as an agent does. The time runs from the first byte sent to the last one received."""
    stream = Stream(size)
    at_site, at_hub = (stream.send, stream.receive) if is_up else (stream.receive, stream.send)
    with thin_link.link(shape) as link, link.resetting(reset_every):
        with link.hub.entered():
            listener = socket.create_server((thin_link.HUB_ADDRESS, 0))
        address = listener.getsockname()

        def accept() -> socket.socket:
            return listener.accept()[0]

        def dial() -> socket.socket:
            with link.site.entered():
                return socket.create_connection(address)

        for end in [(accept, at_hub), (dial, at_site)]:
            threading.Thread(target=stream.repeat, args=end, daemon=True).start()
        stream.is_complete.wait()
        carried = link.carried()
    if stream.received != stream.data or stream.first_sent_at is None:
        raise RuntimeError("the plain socket received other bytes than it sent")
    seconds = stream.last_received_at - stream.first_sent_at
    if size / seconds > shape.bytes_per_second():
        raise RuntimeError("the link is faster than its rate")
    return Passage(seconds, carried)
