"""Keeps the rules in step with their files."""

import asyncio
import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Final, NoReturn

from ratekeeper_server.changes import fingerprint
from ratekeeper_server.memo import forget_all
from ratekeeper_server.rules.files.sources import Sources, find_files
from ratekeeper_server.rules.loader import Loader
from ratekeeper_server.rules.problems import RulesError

log = logging.getLogger(__name__)

# Polling sees every kind of update alike: writes, renames, swapped symlinks, network mounts.
POLL_SECONDS: Final = 0.25


@contextmanager
def _collector_off() -> Iterator[None]:
    """Pause the collector, whose scan of large rules would stall calls and find no cycle."""
    gc.collect()
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        gc.enable()


class LiveRules:
    """Holds the rules in force, in `current`."""

    def __init__(self, sources: Sources) -> None:
        """Raises RulesError."""
        self.loads = 0
        self.failed_reloads = 0
        self.problems: list[str] = []  # The latest reload failed because of these.
        self.sources = sources
        self._asked = asyncio.Event()
        self._loader = Loader(self.sources)
        self.current = self._loader.load()
        self._loaded_from = self._last_seen = self._loader.read
        self._announce()

    def reload_now(self) -> None:
        self._asked.set()

    async def watch(self) -> NoReturn:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._asked.wait(), POLL_SECONDS)
            is_asked = self._asked.is_set()
            self._asked.clear()
            earlier = self.current
            await asyncio.to_thread(self.poll, is_asked)
            if self.current is not earlier:
                forget_all()
            del earlier  # It would keep the old rules in memory.

    def poll(self, is_asked: bool = False) -> None:
        now = self._look()
        is_settled = now == self._last_seen  # A file that is still changing may be half written.
        if is_asked or (is_settled and now != self._loaded_from):
            self._reload()
        self._last_seen = now

    def _look(self) -> dict[Path, object]:
        try:
            files = find_files(self.sources, [])
        except RulesError:
            files = []
        return {path: fingerprint(path) for path in files + self._loader.list_files}

    def _reload(self) -> None:
        self._loader = Loader(self.sources)
        earlier = self.current
        try:
            with _collector_off():
                self.current = self._loader.load(earlier)
        except Exception as error:
            self._report_failure(error)
        else:
            if self.current.problems:
                self._report_failure(RulesError(*self.current.problems))
            else:
                self.problems = []
            if not self.current.problems or self.current.version != earlier.version:
                self._announce()
        self._loaded_from = self._loader.read

    def _report_failure(self, error: Exception) -> None:
        self.failed_reloads += 1
        found = error.problems if isinstance(error, RulesError) else [repr(error)]
        self.problems = [str(each) for each in found]
        log.error(
            "the new rules are bad, so their domains keep their last good ones:\n%s",
            error,
            exc_info=not isinstance(error, RulesError),
        )

    def _announce(self) -> None:
        self.loads += 1
        for warning in self.current.warnings:
            log.warning("%s", warning)
        log.info("loaded rules version %s: %s", self.current.version, self.current)
