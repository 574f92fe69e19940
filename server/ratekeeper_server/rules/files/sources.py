"""Finds and reads the rule files among the files and folders that were named."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from ratekeeper_server.rules.problems import Problem, RulesError

MAX_FILE_BYTES: Final = 16 << 20
_SUFFIXES: Final = (".yaml", ".yml", ".json")
_NEVER_RULES: Final = (".md", ".txt", ".bak", ".orig", ".tmp", "~")


@dataclass(frozen=True)
class Sources:
    """Where the rules are. The switches are for envoyproxy/ratelimit's way of reading folders."""

    paths: Sequence[Path]
    any_suffix: bool = False
    hidden_too: bool = False
    merge_domains: bool = False
    may_be_empty: bool = False  # Folders without a rule file mean that nothing is limited.
    stem: str = ""  # If set, a named folder gives only this entry and those that add `.` to it.
    is_by_xds: bool = False  # There are no rules until the folder has a file, which may be empty.


def find_files(sources: Sources, warnings: list[Problem]) -> list[Path]:
    """Return the files that were named and the rule files in the folders, each once."""
    found: dict[str, Path] = {}
    seen_folders: set[str] = set()
    try:
        for named in sources.paths:
            for path in _files_at(named, sources, seen_folders, is_named=True):
                if path == named or sources.any_suffix or path.name.lower().endswith(_SUFFIXES):
                    found.setdefault(os.path.realpath(path), path)
                elif not path.name.lower().endswith(_NEVER_RULES):
                    message = "skipped: in a folder, only .yaml, .yml and .json files are rules"
                    warnings.append(Problem(str(path), 0, message))
    except OSError as error:
        raise RulesError(Problem(str(error.filename), 0, str(error.strerror))) from None
    return list(found.values())


def _files_at(
    path: Path, sources: Sources, seen_folders: set[str], is_named: bool
) -> Iterator[Path]:
    """Yield a file, or those in a folder that has not been seen yet."""
    if not path.is_dir():
        yield path
    elif (real := os.path.realpath(path)) not in seen_folders:
        seen_folders.add(real)
        for child in sorted(path.iterdir()):
            # A ConfigMap keeps a second copy of each file under `..data`.
            is_hidden = child.name.startswith(".." if sources.hidden_too else ".")
            is_other = is_named and not f"{child.name}.".startswith(f"{sources.stem}.")
            if not (is_hidden or (sources.stem and is_other)):
                yield from _files_at(child, sources, seen_folders, is_named=False)


def read_file(path: Path) -> bytes:
    """Return a file's content. Raises RulesError."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise RulesError(Problem(str(path), 0, str(error.strerror))) from None
    if len(content) > MAX_FILE_BYTES:
        raise RulesError(Problem(str(path), 0, f"larger than {MAX_FILE_BYTES >> 20} MiB; split it"))
    return content
