"""Finds rule files inside Kubernetes manifests, so that they can be checked before a rollout."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Final

from ratekeeper_server.rules.files.sources import MAX_FILE_BYTES, Sources
from ratekeeper_server.rules.files.yaml_reader import Map, read_documents
from ratekeeper_server.rules.loader import Loader, Rules
from ratekeeper_server.rules.problems import Problem, RulesError
from ratekeeper_server.settings import scratch_folder
from ratekeeper_server.text import quoted

_RULES_KEY: Final = re.compile(r"""^[\s{-]*["']?(domain|descriptors|limits)["']?\s*:""", re.M)
_FILE_NAME: Final = re.compile(r"(?!\.\.?$)[\w.-]+")  # Kubernetes allows only such keys.


def load_with_manifests(sources: Sources) -> Rules:
    """Load rules, and any in manifests as if they were mounted. Raises RulesError."""
    with tempfile.TemporaryDirectory(dir=scratch_folder()) as scratch:
        paths: list[Path] = []
        for number, path in enumerate(sources.paths):
            objects = _objects_in(path)
            paths += _unpack(path, objects, Path(scratch, str(number))) if objects else [path]
        unpacked = re.compile(rf"{re.escape(scratch)}/(\d+)/\d+/?([\w.-]*)")

        def manifest(found: re.Match[str]) -> str:
            return str(sources.paths[int(found[1])])

        def in_manifest(problem: Problem) -> Problem:
            message = unpacked.sub(manifest, problem.message)
            if not (found := unpacked.fullmatch(problem.file)):
                return replace(problem, message=message)
            entry = f"in {quoted(found[2])}: " if found[2] else ""
            return Problem(manifest(found), problem.line, entry + message)

        try:
            loaded = Loader(replace(sources, paths=paths)).load()
        except RulesError as error:
            raise RulesError(*map(in_manifest, error.problems)) from None
        return replace(loaded, warnings=list(map(in_manifest, loaded.warnings)))


def _objects_in(path: Path) -> list[Map]:
    """Return the objects of a manifest. Any other path has none, and is left to the loader."""
    if not path.is_file():  # A pipe can be read only once.
        return []
    with suppress(OSError, RulesError), path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES)
        documents = read_documents(str(path), content, []) if b"apiVersion" in content else []
        if any(isinstance(each, Map) and "apiVersion" in each for each in documents):
            return list(_flattened(documents))
    return []


def _flattened(documents: list[Any]) -> Iterator[Map]:
    for each in documents:
        if isinstance(each, Map):
            items = each.get("items")
            yield from _flattened(items) if isinstance(items, list) else [each]


def _unpack(manifest: Path, objects: list[Map], scratch: Path) -> list[Path]:
    """Write each ConfigMap that has rules to a folder, as a pod would see it. Raises RulesError."""
    folders: list[Path] = []
    for each in objects:
        data = each.get("data")
        if each.get("kind") != "ConfigMap" or not isinstance(data, Map):
            continue
        if any(isinstance(text, str) and _is_rules(text) for text in data.values()):
            folders.append(folder := scratch / str(len(folders)))
            folder.mkdir(parents=True)
            for name, text in data.items():
                if not (_FILE_NAME.fullmatch(name) and isinstance(text, str)):
                    message = "a ConfigMap's entry is a file's name and its text; write `name: |`"
                    raise RulesError(Problem(str(manifest), data.lines[name], message))
                # The blank lines give a block's problems their lines in the manifest.
                (folder / name).write_text("\n" * data.lines[name] + text, "utf-8")
    if not folders:
        raise RulesError(Problem(str(manifest), 0, "this manifest has no ConfigMap with rules"))
    return folders


def _is_rules(text: str) -> bool:
    """Tell rules from other files, such as Envoy's, whose `domain` is nested."""
    top_level = "\n".join(line for line in text.splitlines() if not line.startswith((" ", "\t")))
    return bool(_RULES_KEY.search(text if text.lstrip().startswith("{") else top_level))
