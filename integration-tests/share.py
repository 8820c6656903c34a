"""Runs a program as if its files lay on a network share that keeps each host's locks apart.

A seccomp filter grants every `flock` without taking it, and refuses O_TMPFILE and the flags of `renameat2`,
as NFS does.
"""

import ctypes
import errno
import os
import platform
import struct
import sys

FLOCK, OPENAT, RENAMEAT2 = {"x86_64": (73, 257, 316), "aarch64": (32, 56, 276)}[platform.machine()]
LOAD, IF_EQUAL, IF_ANY_BIT, RETURN = 0x20, 0x15, 0x45, 0x06
ALLOW, ERROR = 0x7FFF0000, 0x00050000
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, MODE_FILTER = 22, 38, 2


def step(code: int, operand: int, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, 0, skip_if_false, operand)


def answer(call: int, argument: int, bits: int, error: int) -> bytes:
    """The call ends with `error` if that argument has one of these bits."""
    return (
        step(LOAD, 0)
        + step(IF_EQUAL, call, 3)
        + step(LOAD, 16 + 8 * argument)
        + step(IF_ANY_BIT, bits, 1)
        + step(RETURN, ERROR | error)
    )


rules = (
    answer(FLOCK, 1, 0xFF, 0)
    + answer(OPENAT, 2, os.O_TMPFILE & ~os.O_DIRECTORY, errno.EOPNOTSUPP)
    + answer(RENAMEAT2, 4, 0xFF, errno.EINVAL)
    + step(RETURN, ALLOW)
)
code = ctypes.create_string_buffer(rules)
program = struct.pack("HP", len(rules) // 8, ctypes.addressof(code))
prctl = ctypes.CDLL(None).prctl
zero = ctypes.c_ulong(0)
assert prctl(PR_SET_NO_NEW_PRIVS, ctypes.c_ulong(1), zero, zero, zero) == 0
assert prctl(PR_SET_SECCOMP, ctypes.c_ulong(MODE_FILTER), program, zero, zero) == 0
os.execv(sys.argv[1], sys.argv[1:])
