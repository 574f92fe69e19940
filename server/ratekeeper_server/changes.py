"""Tells whether a file has changed, without reading it."""

from pathlib import Path


def fingerprint(path: Path) -> object:
    """Something that changes when the file does."""
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
