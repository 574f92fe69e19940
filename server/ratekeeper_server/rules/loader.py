"""Compiles rule files into one set of rules."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ratekeeper_server.changes import fingerprint
from ratekeeper_server.memo import NAMES, Memo
from ratekeeper_server.model import Limit, OnFailure
from ratekeeper_server.rules.files.descriptor_spec import DescriptorFile
from ratekeeper_server.rules.files.limit_spec import LimitFile
from ratekeeper_server.rules.files.network_lists import read_networks
from ratekeeper_server.rules.files.sources import Sources, find_files, read_file
from ratekeeper_server.rules.files.spec import check, line_of
from ratekeeper_server.rules.files.yaml_reader import read_documents
from ratekeeper_server.rules.matching.descriptor_tree import DescriptorTree
from ratekeeper_server.rules.matching.limit_list import LimitList
from ratekeeper_server.rules.matching.list_rules import ID_SIZE, ListRule
from ratekeeper_server.rules.problems import Problem, RulesError
from ratekeeper_server.rules.values.addresses import Network
from ratekeeper_server.text import nearest, quoted, suggest, text_of

type Domain = DescriptorTree | LimitList


@dataclass
class _File:
    """What one rule file has contributed."""

    hashes: list[bytes] = field(default_factory=list)  # These are its own and its list files'.
    domains: set[bytes] = field(default_factory=set)


@dataclass(frozen=True)
class Rules:
    """The rules of every domain."""

    domains: dict[bytes, Domain]
    version: str  # This is a hash of the files' contents.
    warnings: list[Problem]
    problems: list[Problem]  # Because of these, some domains have their earlier rules.
    files: dict[str, _File]
    is_awaited: bool = False  # The control plane has sent none yet.

    @cached_property
    def limits(self) -> dict[tuple[str, str], Limit]:
        """Every limit, by its domain and label."""
        domains = self.domains.values()
        return {(each.domain, each.label): each for domain in domains for each in domain.limits}

    @cached_property
    def needs_standby(self) -> bool:
        return any(each.on_failure is OnFailure.local for each in self.limits.values())

    @cached_property
    def _rules_by_id(self) -> dict[bytes, ListRule]:
        lists = [each for each in self.domains.values() if isinstance(each, LimitList)]
        return {rule.id: rule for each in lists for rule in each.rules}

    def rule_at(self, reference: bytes) -> ListRule | None:
        return self._rules_by_id.get(reference[:ID_SIZE])

    def limit_at(self, reference: bytes) -> Limit | None:
        rule = self.rule_at(reference)
        return rule.by_reference(reference) if rule else None

    @cached_property
    def _domain_hints(self) -> Memo[bytes, str]:
        return Memo(NAMES)

    def domain_hint(self, name: bytes) -> str:
        """Return an ending for a notice, which offers the domain that `name` may be a slip for.

        It is kept, since a gateway with a slip asks with every request, and the search is slow.
        """
        name = name[:100]
        hint = self._domain_hints.get(name)
        if hint is None:
            near = nearest(text_of(name), [each.decode() for each in self.domains if each != name])
            hint = self._domain_hints.keep(name, f"; {near}" if near else "", 500)
        return hint

    def why_no_domain(self, name: str) -> str:
        hint = suggest(name, [each.decode() for each in self.domains])
        return f"the rules have no domain {quoted(name)}; {hint}"

    def __str__(self) -> str:
        limits = sum(len(domain.limits) for domain in self.domains.values())
        return f"{_counted(limits, 'limit')} in {_counted(len(self.domains), 'domain')}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


class Loader:
    """One attempt to load the rules."""

    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self.list_files: list[Path] = []  # The rules name these, whether or not they load.
        self.read: dict[Path, object] = {}  # Each file has its fingerprint from before it was read.
        self._warnings: list[Problem] = []
        self._problems: list[Problem] = []
        self._files: dict[str, _File] = {}
        self._bad_files: set[str] = set()
        self._disputed: set[bytes] = set()  # More than one document has these domains.
        self._domains: dict[bytes, Domain] = {}
        self._homes: dict[str, str] = {}

    def load(self, earlier: Rules | None = None) -> Rules:
        """Raises RulesError, with the problems of every file.

        Given the earlier rules, it raises that only if no file can be found. A domain whose new
        rules are bad then keeps those that it had.
        """
        skipped: list[Problem] = []
        paths = find_files(self._sources, skipped)
        if not paths and self._sources.may_be_empty:
            message = "found no rule file, so nothing is limited"
            skipped += [Problem(str(path), 0, message) for path in self._sources.paths]
        elif not paths and not self._sources.is_by_xds:
            message = "found no rule file (.yaml, .yml or .json)"
            raise RulesError(*[Problem(str(path), 0, message) for path in self._sources.paths])
        for path in paths:
            self._files[str(path)] = _File()
            with self._noting_problems(path):
                self._add_file(path)
        if self._problems:
            if earlier is None:
                raise RulesError(*self._problems)
            self._fall_back_on(earlier)
        lists = set(map(os.path.realpath, self.list_files))
        self._warnings += [each for each in skipped if os.path.realpath(each.file) not in lists]
        hashes = sorted(each for file in self._files.values() for each in file.hashes)
        version = hashlib.sha256(b"".join(hashes)).hexdigest()[:12]
        warnings = sorted(set(self._warnings))
        is_awaited = self._sources.is_by_xds and not paths
        return Rules(self._domains, version, warnings, self._problems, self._files, is_awaited)

    @contextmanager
    def _noting_problems(self, path: Path) -> Iterator[None]:
        try:
            yield
        except RulesError as error:
            self._problems += error.problems
            self._bad_files.add(str(path))

    def _fall_back_on(self, earlier: Rules) -> None:
        """Keep each domain that is now missing, since it may have moved into a bad file."""
        doubtful = set(self._disputed)
        if self._sources.merge_domains:  # A domain may have lost only a part of its rules.
            for name in self._bad_files & earlier.files.keys():
                doubtful |= earlier.files[name].domains
        for domain in doubtful:
            self._domains.pop(domain, None)
        kept = earlier.domains.keys() - self._domains.keys()
        self._domains |= {domain: earlier.domains[domain] for domain in kept}
        # The version stands for what is in force, so it has no part in a file that gave nothing.
        for file in self._files.values():
            file.domains -= doubtful
        self._files = {name: file for name, file in self._files.items() if file.domains}
        for name, old in earlier.files.items():
            if old.domains & kept:
                file = self._files.setdefault(name, _File())
                file.domains |= old.domains & kept
                file.hashes += [each for each in old.hashes if each not in file.hashes]

    def _content(self, path: Path, rule_file: Path) -> bytes:
        self.read[path] = fingerprint(path)
        content = read_file(path)
        self._files[str(rule_file)].hashes.append(hashlib.sha256(content).digest())
        return content

    def _add_file(self, path: Path) -> None:
        file = str(path)
        repeats: list[Problem] = []
        documents = read_documents(file, self._content(path, path), repeats)
        if not documents and not self._sources.is_by_xds:
            raise RulesError(Problem(file, 1, "the file is empty; it needs a `domain`"))
        if not any(map(_is_peers, documents)) and repeats:
            raise RulesError(*repeats)
        self._warnings += repeats  # envoyproxy/ratelimit lets the last one win.
        for document in documents:
            with self._noting_problems(path):
                self._files[file].domains.add(self._add_document(path, document))

    def _read_list(self, rule_file: Path, name: str) -> Iterable[Network]:
        path = rule_file.parent / name
        self.list_files.append(path)
        try:
            content = self._content(path, rule_file)
        except RulesError as error:
            raise RulesError(Problem(str(rule_file), 0, f"its list file {error}")) from None
        return read_networks(str(path), content)

    def _add_document(self, path: Path, document: Any) -> bytes:
        """Return the name of its domain."""
        file = str(path)
        domain: Domain
        if _is_peers(document) and "limits" in document:
            message = "a domain has `limits` or `descriptors`, not both"
            raise RulesError(Problem(file, line_of(document, ("limits",)), message))
        if _is_peers(document):
            tree = check(DescriptorFile, file, document, self._warnings)
            name, earlier = tree.domain, self._domains.get(tree.domain.encode())
            if self._sources.merge_domains and isinstance(earlier, DescriptorTree):
                try:
                    earlier.add(tree, file, document)
                except RulesError:
                    self._disputed.add(name.encode())
                    raise
                return name.encode()
            domain = DescriptorTree(tree, file, document)
        else:
            listed = check(LimitFile, file, document, self._warnings)
            name = listed.domain
            domain = LimitList(
                listed, file, document, partial(self._read_list, path), self._warnings
            )
        line = line_of(document, ("domain",))
        if name in self._homes:
            self._disputed.add(name.encode())
            message = f"the domain {quoted(name)} is also in {self._homes[name]}"
            raise RulesError(Problem(file, line, f"{message}; join the two, or rename one"))
        self._homes[name] = f"{file}:{line}"
        self._domains[name.encode()] = domain
        return name.encode()


def _is_peers(document: object) -> bool:
    """Return whether a document has envoyproxy/ratelimit's `descriptors`, even misspelt."""
    keys = list(document)[:100] if isinstance(document, dict) else []
    return bool(get_close_matches("descriptors", keys, cutoff=0.85))


def load(paths: Sequence[Path]) -> Rules:
    return Loader(Sources(paths)).load()
