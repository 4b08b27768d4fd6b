"""Samples that are a working folder, under a path that is the same on any Linux."""

import contextlib
import io
import os
import re
import tarfile
import tempfile
from pathlib import Path

ROOT = Path("/proc/self/cwd")
MACHINE_PATH = re.compile(rb"(?<![\w/])/(home|tmp|root|usr|work)/")


@contextlib.contextmanager
def empty_folder():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        yield


def contents():
    """The files of the working folder, by name."""
    return {str(path): path.read_bytes() for path in sorted(Path().rglob("*")) if path.is_file()}


def pack(name, files):
    path = Path(__file__).with_name(name)
    with tarfile.open(path, "w:xz") as archive:
        for file, data in files.items():
            member = tarfile.TarInfo(file)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    print(f"{name}: {path.stat().st_size:,} bytes")


def members(name, folder=""):
    with tarfile.open(Path(__file__).with_name(name)) as archive:
        wanted = [member for member in archive if member.name.startswith(folder)]
        return {member.name.removeprefix(folder): archive.extractfile(member).read() for member in wanted}


def restore(files, mtime=None):
    """Write files into the working folder."""
    for name, data in files.items():
        (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        if mtime:
            os.utime(path, (mtime, mtime))
