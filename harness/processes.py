"""Child processes that are waited for, and always stopped."""

import fcntl
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from random import SystemRandom

import psutil

ROOT = Path(__file__).parent.parent
_used_ports: set[int] = set()


@cache
def _port_locks() -> int:
    """Open the file in which a process locks one byte for each port that it has chosen."""
    path = Path(tempfile.gettempdir(), f"ratekeeper-ports-{os.getuid()}")
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def free_port() -> int:
    """Return a port that nothing else will take before its server has started.

    It is below the range in which the kernel picks, and parallel runs keep off it until we exit.
    """
    while True:
        port = SystemRandom().randrange(12_000, 32_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            fcntl.lockf(_port_locks(), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
            if port not in _used_ports:
                _used_ports.add(port)
                return port


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_until[T](condition: Callable[[], T], seconds: float = 20) -> T:
    began = time.monotonic()
    while not (result := condition()):
        if (waited := time.monotonic() - began) > seconds:
            raise TimeoutError(f"still false after {seconds} s: {condition}")
        time.sleep(min(0.01 + waited / 10, 0.1))  # Asking often costs more than a long wait gains.
    return result


def has_stopped(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def find_program(name: str) -> str | None:
    folders = [
        Path(sys.executable).parent,
        ROOT / ".tools/conda/bin",
        ROOT / ".tools/bin",
        *os.get_exec_path(),
    ]
    return shutil.which(name, path=os.pathsep.join(map(str, [*folders, "/usr/sbin"])))


@dataclass
class Child:
    process: subprocess.Popen[bytes]
    log_file: Path

    @property
    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    def wait_until(self, condition: Callable[[], object]) -> None:
        wait_until(lambda: self.process.poll() is not None or condition())
        if self.process.poll() is not None:
            raise RuntimeError(f"{self.process.args!r} stopped:\n{self.log}")


@contextmanager
def child(
    command: Sequence[object], log_file: Path, env: Mapping[str, str] | None = None
) -> Iterator[Child]:
    with log_file.open("w") as log:
        process = subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            env={**os.environ, **(env or {})},
            cwd=log_file.parent,
        )
    with supervised(process, log_file) as running:
        yield running


@contextmanager
def supervised(process: subprocess.Popen[bytes], log_file: Path) -> Iterator[Child]:
    """Stop the process at the end of the block, by force if need be."""
    try:
        yield Child(process, log_file)
    finally:
        process.terminate()
        try:
            process.wait(10)
        finally:
            process.kill()
