"""Context managers that change the process's file size limit and umask."""

import os
import resource
import stat
from contextlib import contextmanager


@contextmanager
def limit_file_size(max_bytes):
    """Make the kernel fail writes past `max_bytes`, as on a full disk, but with EFBIG."""
    previous = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, previous[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous)


@contextmanager
def set_umask(mask):
    previous = os.umask(mask)
    try:
        yield
    finally:
        os.umask(previous)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def snapshot_directory(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}
