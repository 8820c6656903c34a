"""A loopback proxy that holds a connection at a chosen byte, stalls, or cuts."""

import socket
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress


class Wire:
    """One connection through a relay."""

    def __init__(self, client: socket.socket, server: socket.socket) -> None:
        self.client, self.server = client, server
        self.flowing = threading.Event()
        self.flowing.set()

    def cut(self) -> None:
        for end in (self.client, self.server):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        self.flowing.set()


# Sees each chunk, and whether it goes to the server. Gives the offset at which to hold it, if any.
Trigger = Callable[[Wire, bool, bytes], int | None]


class Trap:
    """Holds one direction of the first connection that sets off its trigger. Others pass."""

    def __init__(self, trigger: Trigger) -> None:
        self._trigger, self._lock, self._released = trigger, threading.Lock(), threading.Event()
        self._has_caught = False

    def is_reached(self) -> bool:
        return self._has_caught

    def is_released(self) -> bool:
        return self._released.is_set()

    def release(self) -> None:
        self._released.set()

    def filter(self, wire: Wire, upward: bool, chunk: bytes) -> bytes:
        """Gives what is still to be sent, once it may be."""
        with self._lock:
            offset = None if self._has_caught or self.is_released() else self._trigger(wire, upward, chunk)
            if offset is None:
                return chunk
            (wire.server if upward else wire.client).sendall(chunk[:offset])
            self._has_caught = True
        self._released.wait()
        return chunk[offset:]


class Relay:
    def __init__(self, to_port: int) -> None:
        self._to_port, self._listener = to_port, socket.create_server(("127.0.0.1", 0))
        self.port: int = self._listener.getsockname()[1]
        self._wires: set[Wire] = set()
        self._traps: list[Trap] = []
        # The bytes that it has passed on, by whether they went to the server. Those that a trap lets
        # through before it holds the rest are not counted.
        self.carried: Counter[bool] = Counter()
        self._counting = threading.Lock()
        threading.Thread(target=self._accept, daemon=True).start()

    def trap(self, trigger: Trigger) -> Trap:
        trap = Trap(trigger)
        self._traps = [*(earlier for earlier in self._traps if not earlier.is_released()), trap]
        return trap

    def wires(self) -> list[Wire]:
        return list(self._wires)

    def cut(self) -> bool:
        """Says whether there was anything to cut."""
        wires = self.wires()
        for wire in wires:
            wire.cut()
        return bool(wires)

    def stall(self) -> list[Wire]:
        """The present connections stay open, and pass on nothing, not even their end."""
        wires = self.wires()
        for wire in wires:
            wire.flowing.clear()
        return wires

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[self._listener.accept()[0]], daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with client, suppress(OSError), socket.create_connection(("127.0.0.1", self._to_port)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            wire = Wire(client, server)
            self._wires.add(wire)
            back = threading.Thread(target=self._pump, args=[wire, False], daemon=True)
            back.start()
            self._pump(wire, True)
            back.join()
            self._wires.discard(wire)

    def _pump(self, wire: Wire, upward: bool) -> None:
        sender, receiver = (wire.client, wire.server) if upward else (wire.server, wire.client)
        with suppress(OSError):
            while chunk := sender.recv(1 << 16):
                # Also the traps that are set while another holds this chunk.
                passed: list[Trap] = []
                while trap := next((trap for trap in self._traps if trap not in passed), None):
                    chunk = trap.filter(wire, upward, chunk)
                    passed.append(trap)
                wire.flowing.wait()
                receiver.sendall(chunk)
                with self._counting:
                    self.carried[upward] += len(chunk)
        wire.flowing.wait()
        wire.cut()
