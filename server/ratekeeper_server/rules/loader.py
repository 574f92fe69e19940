"""Finds rule files and compiles them into one set of rules."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from ratekeeper_server.rules.descriptor_spec import DescriptorFile
from ratekeeper_server.rules.descriptor_tree import DescriptorTree
from ratekeeper_server.rules.problems import Problem, RulesError, quoted
from ratekeeper_server.rules.spec import check, line_of
from ratekeeper_server.rules.yaml_reader import read_documents

MAX_FILE_BYTES: Final = 16 << 20
_SUFFIXES: Final = (".yaml", ".yml", ".json")
_NEVER_RULES: Final = (".md", ".txt", ".bak", ".orig", ".tmp", "~")


@dataclass(frozen=True)
class Rules:
    domains: dict[bytes, DescriptorTree]
    version: str  # a hash of the files' contents
    warnings: list[Problem]

    def __str__(self) -> str:
        limits = sum(len(domain.limits) for domain in self.domains.values())
        return f"{_counted(limits, 'limit')} in {_counted(len(self.domains), 'domain')}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def find_files(paths: Sequence[Path], warnings: list[Problem]) -> list[Path]:
    """The files named, and the rule files in the folders named; each once."""
    found: dict[str, Path] = {}
    seen_folders: set[str] = set()

    def visit(path: Path, named: bool) -> None:
        real = os.path.realpath(path)
        if path.is_dir():
            if real not in seen_folders:
                seen_folders.add(real)
                for child in sorted(path.iterdir()):
                    # A ConfigMap keeps a second copy of each file under `..data`.
                    if not child.name.startswith("."):
                        visit(child, named=False)
        elif named or path.name.lower().endswith(_SUFFIXES):
            found.setdefault(real, path)
        elif not path.name.lower().endswith(_NEVER_RULES):
            message = "skipped: in a folder, only .yaml, .yml and .json files are rules"
            warnings.append(Problem(str(path), 0, message))

    for path in paths:
        try:
            visit(path, named=True)
        except OSError as error:
            raise RulesError(Problem(str(error.filename), 0, str(error.strerror))) from None
    return list(found.values())


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise RulesError(Problem(str(path), 0, str(error.strerror))) from None
    if len(content) > MAX_FILE_BYTES:
        raise RulesError(Problem(str(path), 0, f"larger than {MAX_FILE_BYTES >> 20} MiB; split it"))
    return content


def load(paths: Sequence[Path]) -> Rules:
    """Raises RulesError, with the problems of every file."""
    warnings: list[Problem] = []
    problems: list[Problem] = []
    domains: dict[bytes, DescriptorTree] = {}
    homes: dict[str, str] = {}
    hashes = []
    files = find_files(paths, warnings)
    if not files:
        message = "found no .yaml, .yml or .json file"
        raise RulesError(*[Problem(str(path), 0, message) for path in paths])
    for path in files:
        file = str(path)
        try:
            content = _read(path)
            hashes.append(hashlib.sha256(content).digest())
            documents = read_documents(file, content, warnings)
            if not documents:
                problems.append(Problem(file, 1, "the file is empty; it needs a `domain`"))
            for document in documents:
                spec = check(DescriptorFile, file, document, warnings)
                line = line_of(document, ("domain",))
                if spec.domain in homes:
                    message = f"the domain {quoted(spec.domain)} is also in {homes[spec.domain]}"
                    problems.append(Problem(file, line, f"{message}; join the two, or rename one"))
                homes[spec.domain] = f"{file}:{line}"
                domains[spec.domain.encode()] = DescriptorTree(spec, file, document)
        except RulesError as error:
            problems += error.problems
    if problems:
        raise RulesError(*problems)
    version = hashlib.sha256(b"".join(sorted(hashes))).hexdigest()[:12]
    return Rules(domains, version, sorted(set(warnings)))
