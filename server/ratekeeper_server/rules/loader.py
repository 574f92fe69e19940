"""Finds rule files and compiles them into one set of rules."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Final, TypeAlias

from ratekeeper_server.changes import fingerprint
from ratekeeper_server.model import Limit
from ratekeeper_server.rules.files.descriptor_spec import DescriptorFile
from ratekeeper_server.rules.files.limit_spec import LimitFile
from ratekeeper_server.rules.files.network_lists import read_networks
from ratekeeper_server.rules.files.spec import check, line_of
from ratekeeper_server.rules.files.yaml_reader import read_documents
from ratekeeper_server.rules.matching.descriptor_tree import DescriptorTree
from ratekeeper_server.rules.matching.limit_list import LimitList
from ratekeeper_server.rules.problems import Problem, RulesError
from ratekeeper_server.rules.values.addresses import Network
from ratekeeper_server.text import quoted, suggest

MAX_FILE_BYTES: Final = 16 << 20
_SUFFIXES: Final = (".yaml", ".yml", ".json")
_NEVER_RULES: Final = (".md", ".txt", ".bak", ".orig", ".tmp", "~")


@dataclass(frozen=True)
class Sources:
    """Files and folders. The switches are for envoyproxy/ratelimit's way of reading them."""

    paths: Sequence[Path]
    any_suffix: bool = False
    hidden_too: bool = False
    merge_domains: bool = False


Domain: TypeAlias = DescriptorTree | LimitList


@dataclass(frozen=True)
class Rules:
    domains: dict[bytes, Domain]
    version: str  # a hash of the files' contents
    warnings: list[Problem]

    @cached_property
    def limits(self) -> dict[tuple[str, str], Limit]:
        """By domain and label."""
        domains = self.domains.values()
        return {(each.domain, each.label): each for domain in domains for each in domain.limits}

    def why_no_domain(self, name: str) -> str:
        hint = suggest(name, [each.decode() for each in self.domains])
        return f"the rules have no domain {quoted(name)}; {hint}"

    def __str__(self) -> str:
        limits = sum(len(domain.limits) for domain in self.domains.values())
        return f"{_counted(limits, 'limit')} in {_counted(len(self.domains), 'domain')}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def find_files(sources: Sources, warnings: list[Problem]) -> list[Path]:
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
                    if not child.name.startswith(".." if sources.hidden_too else "."):
                        visit(child, named=False)
        elif named or sources.any_suffix or path.name.lower().endswith(_SUFFIXES):
            found.setdefault(real, path)
        elif not path.name.lower().endswith(_NEVER_RULES):
            message = "skipped: in a folder, only .yaml, .yml and .json files are rules"
            warnings.append(Problem(str(path), 0, message))

    for path in sources.paths:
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


class Loader:
    """One attempt to load the rules."""

    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self.list_files: list[Path] = []  # that the rules name, whether or not they load
        self.read: dict[Path, object] = {}  # every file's fingerprint, from before it was read
        self._warnings: list[Problem] = []
        self._hashes: list[bytes] = []
        self._domains: dict[bytes, Domain] = {}
        self._homes: dict[str, str] = {}

    def load(self) -> Rules:
        """Raises RulesError, with the problems of every file."""
        skipped: list[Problem] = []
        problems: list[Problem] = []
        files = find_files(self._sources, skipped)
        if not files:
            message = "found no rule file (.yaml, .yml or .json)"
            raise RulesError(*[Problem(str(path), 0, message) for path in self._sources.paths])
        for path in files:
            try:
                self._add_file(path)
            except RulesError as error:
                problems += error.problems
        if problems:
            raise RulesError(*problems)
        lists = set(map(os.path.realpath, self.list_files))
        self._warnings += [each for each in skipped if os.path.realpath(each.file) not in lists]
        version = hashlib.sha256(b"".join(sorted(self._hashes))).hexdigest()[:12]
        return Rules(self._domains, version, sorted(set(self._warnings)))

    def _content(self, path: Path) -> bytes:
        self.read[path] = fingerprint(path)
        content = _read(path)
        self._hashes.append(hashlib.sha256(content).digest())
        return content

    def _add_file(self, path: Path) -> None:
        file = str(path)
        repeats: list[Problem] = []
        documents = read_documents(file, self._content(path), repeats)
        if not documents:
            raise RulesError(Problem(file, 1, "the file is empty; it needs a `domain`"))
        if not any(map(_is_peers, documents)) and repeats:
            raise RulesError(*repeats)
        self._warnings += repeats  # envoyproxy/ratelimit lets the last one win

        def read_list(name: str) -> Iterable[Network]:
            self.list_files.append(path.parent / name)
            try:
                content = self._content(self.list_files[-1])
            except RulesError as error:
                raise RulesError(Problem(file, 0, f"its list file {error}")) from None
            return read_networks(str(self.list_files[-1]), content)

        for document in documents:
            domain: Domain
            if _is_peers(document) and "limits" in document:
                message = "a domain has `limits` or `descriptors`, not both"
                raise RulesError(Problem(file, line_of(document, ("limits",)), message))
            if _is_peers(document):
                tree = check(DescriptorFile, file, document, self._warnings)
                earlier = self._domains.get(tree.domain.encode())
                if self._sources.merge_domains and isinstance(earlier, DescriptorTree):
                    earlier.add(tree, file, document)
                    continue
                name, domain = tree.domain, DescriptorTree(tree, file, document)
            else:
                listed = check(LimitFile, file, document, self._warnings)
                name, domain = listed.domain, LimitList(listed, file, document, read_list)
            line = line_of(document, ("domain",))
            if name in self._homes:
                message = f"the domain {quoted(name)} is also in {self._homes[name]}"
                raise RulesError(Problem(file, line, f"{message}; join the two, or rename one"))
            self._homes[name] = f"{file}:{line}"
            self._domains[name.encode()] = domain


def _is_peers(document: object) -> bool:
    """Whether it has `descriptors`, however that is misspelt."""
    keys = list(document)[:100] if isinstance(document, dict) else []
    return bool(get_close_matches("descriptors", keys, cutoff=0.85))


def load(paths: Sequence[Path]) -> Rules:
    return Loader(Sources(paths)).load()
