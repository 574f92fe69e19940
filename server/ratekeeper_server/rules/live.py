"""Keeps the rules in step with their files."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Final, NoReturn

from ratekeeper_server.rules.loader import find_files, load
from ratekeeper_server.rules.problems import RulesError

log = logging.getLogger(__name__)

# Polling sees every kind of update alike: writes, renames, swapped symlinks, network mounts.
POLL_SECONDS: Final = 0.25


class LiveRules:
    def __init__(self, paths: Sequence[Path]) -> None:
        """Raises RulesError."""
        self.failed_reloads = 0
        self._paths = paths
        self._asked = asyncio.Event()
        self._loaded_from = self._look()
        self.current = load(paths)
        self._announce()

    def reload_now(self) -> None:
        self._asked.set()

    async def watch(self) -> NoReturn:
        before = self._loaded_from
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._asked.wait(), POLL_SECONDS)
            now = await asyncio.to_thread(self._look)
            # A file that is still changing may be half written.
            if self._asked.is_set() or self._loaded_from != now == before:
                self._asked.clear()
                self._loaded_from = now
                await asyncio.to_thread(self._reload)
            before = now

    def _look(self) -> object:
        try:
            stats = [(path, path.stat()) for path in find_files(self._paths, [])]
        except (OSError, RulesError) as error:
            return str(error)
        return [(path, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats]

    def _reload(self) -> None:
        try:
            self.current = load(self._paths)
        except Exception as error:
            self.failed_reloads += 1
            log.error(
                "the new rules are bad, so version %s stays:\n%s",
                self.current.version,
                error,
                exc_info=not isinstance(error, RulesError),
            )
        else:
            self._announce()

    def _announce(self) -> None:
        for warning in self.current.warnings:
            log.warning("%s", warning)
        log.info("loaded rules version %s: %s", self.current.version, self.current)
