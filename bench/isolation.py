"""Keeps a benchmark, and all that it starts, off the network."""

import fcntl
import os
import socket
import struct
import sys

INSIDE = "ROWFERRY_BENCH_ISOLATED"
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def only_loopback() -> None:
    """Starts this program anew in a network namespace of its own, and returns there."""
    if INSIDE not in os.environ:
        # Not mapped to root, as which PostgreSQL would refuse to run.
        unprivileged = ["--map-current-user", "--keep-caps"] if os.geteuid() else []
        command = ["unshare", "--net", *unprivileged, sys.executable, *sys.orig_argv[1:]]
        os.execvpe("unshare", command, {**os.environ, INSIDE: "1"})
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
