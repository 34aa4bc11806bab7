"""Launcher that restricts itself with Landlock and seccomp, then executes a program. It needs no privileges.

Usage: landlock.py NETWORK [list=PATH | read=PATH | write=PATH | device=PATH]... -- PROGRAM [ARGUMENT]...

NETWORK is `none`, `listen` or `any`. This is a script because `preexec_fn` is unsafe in a process with
threads. It imports only the standard library, so that it can run under `python -IS`.
"""

import ctypes
import errno
import os
import signal
import stat
import struct
import sys

MIN_ABI = 2
"""ABI 1 denies every rename and hard link between directories, which steps need."""

# The three Landlock system calls have these numbers on both supported architectures.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_QUERY_VERSION = 1
_RULE_PATH_BENEATH, _RULE_NET_PORT = 1, 2

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 1 << 1, 1 << 2, 1 << 3
_MAKE_CHAR, _MAKE_BLOCK, _TRUNCATE, _IOCTL_DEV = 1 << 6, 1 << 11, 1 << 14, 1 << 15
_FILE_ACCESS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL_DEV
_ACCESS_BY_MODE = {
    "list": _READ_DIR,
    "read": _EXECUTE | _READ_FILE | _READ_DIR,
    "write": ~(_MAKE_CHAR | _MAKE_BLOCK | _IOCTL_DEV),
    "device": _WRITE_FILE | _READ_FILE | _READ_DIR | _TRUNCATE | _IOCTL_DEV,
}
_BIND_TCP = 1
# Each maps an ABI version to the mask of all rights that exist from that version on.
_FILESYSTEM_MASKS = {2: 0x3FFF, 3: 0x7FFF, 5: 0xFFFF, 9: 0x1FFFF}
_NETWORK_MASKS = {4: 0b11, 10: 0b1111}
_SCOPE_MASKS = {6: 0b11}

# By machine: AUDIT_ARCH, and the numbers of socket(2) and connect(2).
_SECCOMP_ARCHITECTURES = {"x86_64": (0xC000003E, 41, 42), "aarch64": (0xC00000B7, 198, 203)}
_IO_URING_SETUP, _X32_SYSCALL_BIT = 425, 0x40000000
_AF_UNIX, _AF_INET = 1, 2
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _SECCOMP_MODE_FILTER = 22, 38, 2
_CAPABILITY_VERSION_3, _CAP_DAC_OVERRIDE = 0x20080522, 1 << 1


def _call_libc(name: str, *arguments: int | bytes | ctypes.Array[ctypes.c_char]) -> int:
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    result: int = function(*(ctypes.c_long(value) if isinstance(value, int) else value for value in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def get_abi_version() -> int:
    """Return the kernel's Landlock ABI version, or 0 if Landlock cannot be used."""
    if sys.platform != "linux" or os.uname().machine not in _SECCOMP_ARCHITECTURES:
        return 0
    try:
        return _call_libc("syscall", _CREATE_RULESET, 0, 0, _QUERY_VERSION)
    except OSError:
        return 0


def _restrict_access(network: str, path_rules: list[str]) -> None:
    """Deny every right that the kernel's ABI has, except those in `path_rules`. Absent paths are skipped."""
    abi = get_abi_version()
    filesystem_mask, network_mask, scope_mask = (
        max((mask for version, mask in masks.items() if version <= abi), default=0)
        for masks in (_FILESYSTEM_MASKS, {} if network == "any" else _NETWORK_MASKS, _SCOPE_MASKS)
    )
    attributes = struct.pack("=QQQ", filesystem_mask, network_mask, scope_mask)
    ruleset = _call_libc("syscall", _CREATE_RULESET, attributes, len(attributes), 0)
    for rule in path_rules:
        mode, _, path = rule.partition("=")
        try:
            descriptor = os.open(path, os.O_PATH)
        except FileNotFoundError, PermissionError:
            continue
        access = _ACCESS_BY_MODE[mode] & filesystem_mask
        if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            access &= _FILE_ACCESS
        _call_libc("syscall", _ADD_RULE, ruleset, _RULE_PATH_BENEATH, struct.pack("=Qi", access, descriptor), 0)
        os.close(descriptor)
    if network == "listen" and network_mask:
        # A rule for port 0 allows only a port that the kernel assigns.
        _call_libc("syscall", _ADD_RULE, ruleset, _RULE_NET_PORT, struct.pack("=QQ", _BIND_TCP, 0), 0)
    _call_libc("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _restrict_sockets(allowed_family: int) -> None:
    """Deny connect(2), io_uring, and sockets of any family but AF_UNIX and `allowed_family`.

    Landlock covers TCP only from ABI 4, Unix sockets such as the session bus from 9, and UDP from 10.
    """
    architecture, socket_call, connect_call = _SECCOMP_ARCHITECTURES[os.uname().machine]
    load, jump_if_equal, jump_if_at_least, return_value = 0x20, 0x15, 0x35, 0x06
    number_offset, architecture_offset, first_argument_offset = 0, 4, 16
    # Classic BPF: opcode, instructions to skip if true, instructions to skip if false, operand.
    instructions = [
        (load, 0, 0, architecture_offset),
        (jump_if_equal, 0, 8, architecture),
        (load, 0, 0, number_offset),
        (jump_if_at_least, 6, 0, _X32_SYSCALL_BIT),
        (jump_if_equal, 5, 0, _IO_URING_SETUP),
        (jump_if_equal, 4, 0, connect_call),
        (jump_if_equal, 0, 4, socket_call),
        (load, 0, 0, first_argument_offset),
        (jump_if_equal, 2, 0, _AF_UNIX),
        (jump_if_equal, 1, 0, allowed_family),
        (return_value, 0, 0, 0x00050000 | errno.EACCES),  # SECCOMP_RET_ERRNO
        (return_value, 0, 0, 0x7FFF0000),  # SECCOMP_RET_ALLOW
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *fields) for fields in instructions))
    program = struct.pack("@HP", len(instructions), ctypes.addressof(code))
    _call_libc("prctl", _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, program, 0, 0)


def _drop_capabilities() -> None:
    """Drop all but CAP_DAC_OVERRIDE, which root in a container needs for a volume of another user."""
    header = ctypes.create_string_buffer(struct.pack("=Ii", _CAPABILITY_VERSION_3, 0))
    current = ctypes.create_string_buffer(24)
    _call_libc("capget", header, current)
    retained = struct.unpack_from("=I", current)[0] & _CAP_DAC_OVERRIDE
    _call_libc("capset", header, struct.pack("=6I", retained, retained, 0, 0, 0, 0))


def main() -> None:
    separator_index = sys.argv.index("--")
    (network, *path_rules), command = sys.argv[1:separator_index], sys.argv[separator_index + 1 :]
    try:
        _call_libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        _restrict_access(network, path_rules)
        if network != "any":
            _restrict_sockets(_AF_INET if network == "listen" else _AF_UNIX)
        _drop_capabilities()
        # Python ignores these signals, and the program would inherit that.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.execv(command[0], command)
    except OSError as error:
        sys.exit(f"cannot start {command[0]} under Landlock: {error.strerror}")


if __name__ == "__main__":
    main()
