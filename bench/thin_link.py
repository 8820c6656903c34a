"""A thin link for real TCP: a rate, a delay and a drop-tail queue in each direction.

Its two ends, `site` and `hub`, are new network namespaces with a TUN device each, and a thread carries IPv4
packets between them. Nothing else leads into or out of them. Run this file to use a link by hand.
"""

import argparse
import ctypes
import fcntl
import math
import os
import select
import signal
import socket
import struct
import subprocess
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import isolation
import options

HUB_ADDRESS, SITE_ADDRESS = "10.77.0.1", "10.77.0.2"
MTU = 1500
# A packet of this size holds rows, since keep-alives, reports and acknowledgements are smaller.
LARGE_PACKET = 1000
CLONE_NEWNET = 0x40000000
TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x1, 0x1000
SYN, RST, ACK = 0x02, 0x04, 0x10
THREAD_NAMESPACE = "/proc/thread-self/ns/net"


def call_libc(function: str, *arguments: int) -> None:
    """Python has `os.unshare` and `os.setns` only from version 3.12."""
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


@contextmanager
def restoring_namespace() -> Iterator[None]:
    with open(THREAD_NAMESPACE) as before:
        try:
            yield
        finally:
            call_libc("setns", before.fileno(), CLONE_NEWNET)


class End:
    """A network namespace that has only loopback and one end of the link."""

    def __init__(self, address: str, peer: str, congestion_control: str | None) -> None:
        with restoring_namespace():
            call_libc("unshare", CLONE_NEWNET)
            self.namespace = os.open(THREAD_NAMESPACE, os.O_RDONLY)
            self.device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
            fcntl.ioctl(self.device, TUNSETIFF, struct.pack("16sH22x", b"thin", IFF_TUN | IFF_NO_PI))
            commands = [
                "link set lo up",
                f"address add {address} peer {peer} dev thin",
                # The device must hold a burst while the link's thread waits for a core.
                f"link set thin mtu {MTU} txqueuelen 10000 up",
            ]
            subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)
            if congestion_control:
                Path("/proc/sys/net/ipv4/tcp_congestion_control").write_text(congestion_control)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """The sockets, threads and processes that this thread makes in the block stay at this end."""
        with restoring_namespace():
            call_libc("setns", self.namespace, CLONE_NEWNET)
            yield

    def nsenter(self) -> str:
        """Gives the words that run a command of another shell at this end."""
        process = f"/proc/{os.getpid()}"
        user = f" --user={process}/ns/user --preserve-credentials" if os.geteuid() else ""
        return f"nsenter{user} --net={process}/fd/{self.namespace}"

    def close(self) -> None:
        os.close(self.device)
        os.close(self.namespace)


def checksum(data: bytes) -> bytes:
    total = sum(struct.unpack(f"!{len(data) // 2}H", data))
    while total > 0xFFFF:
        total = (total & 0xFFFF) + (total >> 16)
    return struct.pack("!H", total ^ 0xFFFF)


@dataclass(frozen=True)
class Flow:
    """One direction of a TCP connection. Each field has the sender's value, and then the receiver's."""

    addresses: bytes
    ports: bytes

    def reset_packet(self, sequence: bytes) -> bytes:
        """Makes the RST with which the receiver would end the sender's connection."""
        addresses = self.addresses[4:] + self.addresses[:4]
        tcp = self.ports[2:] + self.ports[:2] + sequence + struct.pack("!IBBH", 0, 5 << 4, RST, 0)
        pseudo_header = addresses + struct.pack("!HH", socket.IPPROTO_TCP, 20)
        ip = struct.pack("!BBHIBB", 0x45, 0, 40, 0, 64, socket.IPPROTO_TCP)
        return ip + checksum(ip + addresses) + addresses + tcp + checksum(pseudo_header + tcp) + bytes(2)


@dataclass(frozen=True)
class Shape:
    kbit: float
    round_trip: float = 0.6
    queue_seconds: float = 2
    # The default is the host's own.
    congestion_control: str | None = None

    def bytes_per_second(self) -> float:
        return self.kbit * 1000 / 8


@dataclass
class Direction:
    """Sizes are IP bytes, and times are those of `time.monotonic`."""

    shape: Shape
    sender: End
    receiver: End
    # What has arrived at the far end.
    carried: int = 0
    packets: int = 0
    # What the full queue has refused.
    dropped: int = 0
    last_packet_at: float = 0
    last_large_packet_at: float = 0
    # When the sender first tried to open each connection, whether or not that got through.
    dials: list[float] = field(default_factory=list)
    free_at: float = 0
    under_way: deque[tuple[float, bytes]] = field(default_factory=deque)
    # The next byte that each connection expects from the far end, which is the number that its RST needs.
    expected: dict[Flow, bytes] = field(default_factory=dict)
    dialled: set[Flow] = field(default_factory=set)
    were_reset: set[Flow] = field(default_factory=set)

    def take(self, is_silent: bool) -> None:
        with suppress(BlockingIOError):
            while packet := os.read(self.sender.device, MTU):
                is_ipv4 = packet[0] >> 4 == 4
                if is_ipv4 and self.admit(packet) and not is_silent:
                    self.enqueue(packet)

    def admit(self, packet: bytes) -> bool:
        """Tracks connections. Like a firewall that has forgotten one, it answers its packets with RST."""
        if packet[9] != socket.IPPROTO_TCP:
            return True
        tcp = packet[4 * (packet[0] & 0xF) :]
        flow = Flow(packet[12:20], tcp[:4])
        acknowledged, flags = tcp[8:12], tcp[13]
        if flags & SYN:
            self.were_reset.discard(flow)
            if not flags & ACK and flow not in self.dialled:
                self.dialled.add(flow)
                self.dials.append(time.monotonic())
        elif flow in self.were_reset:
            if not flags & RST:
                os.write(self.sender.device, flow.reset_packet(acknowledged))
            return False
        if flags & ACK:
            self.expected[flow] = acknowledged
        return True

    def enqueue(self, packet: bytes) -> None:
        now = time.monotonic()
        if self.free_at - now > self.shape.queue_seconds:
            self.dropped += len(packet)
            return
        self.free_at = max(self.free_at, now) + len(packet) / self.shape.bytes_per_second()
        self.under_way.append((self.free_at + self.shape.round_trip / 2, packet))

    def next_arrival(self) -> float:
        return self.under_way[0][0] if self.under_way else math.inf

    def deliver(self) -> None:
        now = time.monotonic()
        while self.next_arrival() <= now:
            _, packet = self.under_way.popleft()
            os.write(self.receiver.device, packet)
            self.carried += len(packet)
            self.packets += 1
            self.last_packet_at = now
            if len(packet) >= LARGE_PACKET:
                self.last_large_packet_at = now

    def lose_packets(self) -> None:
        self.under_way.clear()
        self.free_at = 0

    def reset(self) -> None:
        self.lose_packets()
        for flow, sequence in self.expected.items():
            os.write(self.sender.device, flow.reset_packet(sequence))
        self.were_reset.update(self.expected)
        self.expected.clear()


class Link:
    def __init__(self, shape: Shape, site: End, hub: End) -> None:
        self.site = site
        self.hub = hub
        self.up = Direction(shape, site, hub)
        self.down = Direction(shape, hub, site)
        self.resets = 0
        self.is_silent = False
        self.is_closed = False
        self.lock = threading.Lock()

    def carried(self) -> int:
        return self.up.carried + self.down.carried

    def last_packet_at(self) -> float:
        return max(self.up.last_packet_at, self.down.last_packet_at)

    def reset(self) -> None:
        """Resets every connection at both ends, and loses what is under way. New connections work."""
        with self.lock:
            self.resets += 1
            self.up.reset()
            self.down.reset()

    def silence(self) -> None:
        """Makes the link a black hole: until `restore`, every packet is lost and nobody is told."""
        with self.lock:
            self.is_silent = True
            self.up.lose_packets()
            self.down.lose_packets()

    def restore(self) -> None:
        self.is_silent = False

    @contextmanager
    def resetting(self, every: float | None) -> Iterator[None]:
        """Resets the link at this interval during the block, or never if there is none."""
        ended = threading.Event()

        def repeat() -> None:
            while not ended.wait(every):
                self.reset()

        breaker = threading.Thread(target=repeat, daemon=True)
        breaker.start()
        try:
            yield
        finally:
            ended.set()
            breaker.join()

    def carry(self) -> None:
        while not self.is_closed:
            with self.lock:
                for direction in [self.up, self.down]:
                    direction.take(self.is_silent)
                    direction.deliver()
                pause = min(self.up.next_arrival(), self.down.next_arrival()) - time.monotonic()
            select.select([self.site.device, self.hub.device], [], [], min(max(pause, 0), 0.5))


@contextmanager
def link(shape: Shape) -> Iterator[Link]:
    """Needs the right to make network namespaces, which `isolation.only_loopback` gives."""
    with (
        closing(End(SITE_ADDRESS, HUB_ADDRESS, shape.congestion_control)) as site,
        closing(End(HUB_ADDRESS, SITE_ADDRESS, shape.congestion_control)) as hub,
    ):
        made = Link(shape, site, hub)
        carrier = threading.Thread(target=made.carry, daemon=True)
        carrier.start()
        try:
            yield made
        finally:
            made.is_closed = True
            carrier.join()


def add_tcp_option(flags: argparse.ArgumentParser) -> None:
    allowed = Path("/proc/sys/net/ipv4/tcp_allowed_congestion_control").read_text().split()
    default = Path("/proc/sys/net/ipv4/tcp_congestion_control").read_text().strip()
    meaning = "TCP's congestion control at both ends (default: the host's, %(default)s)"
    flags.add_argument("--tcp", choices=allowed, default=default, help=meaning)


def describe(direction: Direction) -> str:
    queued = max(direction.free_at - time.monotonic(), 0)
    return f"{direction.carried:,} bytes, {direction.dropped:,} dropped, {queued:.1f} s queued"


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--kbit", type=options.size, default=256, help="kbit/s in each direction (256)")
    flags.add_argument("--round-trip", type=float, default=0.6, help="in seconds (0.6)")
    flags.add_argument("--queue", type=options.size, default=2, help="in seconds at that rate (2)")
    flags.add_argument("--reset-every", type=options.size, help="seconds between resets (never)")
    flags.add_argument("--report-every", type=options.size, default=5, help="seconds between counts (5)")
    add_tcp_option(flags)
    arguments = flags.parse_args()
    isolation.only_loopback()
    shape = Shape(arguments.kbit, arguments.round_trip, arguments.queue, arguments.tcp)
    signals = {signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGTERM}
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    with link(shape) as thin, thin.resetting(arguments.reset_every):
        print(f"at the hub, {HUB_ADDRESS}: {thin.hub.nsenter()} COMMAND")
        print(f"at the site, {SITE_ADDRESS}: {thin.site.nsenter()} COMMAND")
        print(f"reset all connections: kill -USR1 {os.getpid()}")
        print(f"begin or end a black hole: kill -USR2 {os.getpid()}", flush=True)
        while True:
            received = signal.sigtimedwait(signals, arguments.report_every)
            match received.si_signo if received else None:
                case signal.SIGUSR1:
                    thin.reset()
                case signal.SIGUSR2 if thin.is_silent:
                    thin.restore()
                case signal.SIGUSR2:
                    thin.silence()
                case signal.SIGINT | signal.SIGTERM:
                    return
            counts = f"up {describe(thin.up)}; down {describe(thin.down)}; {len(thin.up.dials)} dials"
            print(time.strftime("%X"), counts + ("; silent" if thin.is_silent else ""), flush=True)


if __name__ == "__main__":
    main()
