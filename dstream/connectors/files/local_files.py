"""Two things that the operating system knows of a local file, and that `os.stat` does not tell."""

import contextlib
import ctypes
import os
import struct
import sys

_AT_FDCWD, _STATX_BTIME, _STATX_BYTES, _BTIME_AT = -100, 0x800, 256, 80
_STATX = getattr(ctypes.CDLL(None), "statx", None) if sys.platform == "linux" else None


def birth_ns(path: str) -> int:
    """When a file was created, or 0 if that is not known. It tells a file from a deleted one whose inode it has got."""
    if _STATX is None:
        return int(getattr(os.stat(path), "st_birthtime", 0) * 1e9)
    found = ctypes.create_string_buffer(_STATX_BYTES)
    if _STATX(_AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME, found):
        return 0
    seconds, nanoseconds = struct.unpack_from("qI", found, _BTIME_AT)
    return seconds * 10**9 + nanoseconds if struct.unpack_from("I", found)[0] & _STATX_BTIME else 0


def open_for_writing() -> set[str]:
    """The real paths of the files that are being written by those processes that this one may look at."""
    import psutil

    paths: set[str] = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            paths.update(file.path for file in process.open_files() if getattr(file, "mode", "w") != "r")
    return paths
