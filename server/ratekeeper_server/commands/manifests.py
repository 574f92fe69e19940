"""Finds rule files inside Kubernetes manifests, so that they can be checked before a rollout."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Final

from ratekeeper_server.rules.files.yaml_reader import Map, read_documents
from ratekeeper_server.rules.loader import MAX_FILE_BYTES
from ratekeeper_server.rules.problems import Problem, RulesError

_RULES_KEY: Final = re.compile(r"""^[\s{-]*["']?(domain|descriptors|limits)["']?\s*:""", re.M)
_FILE_NAME: Final = re.compile(r"(?!\.\.?$)[\w.-]+")  # Kubernetes allows only such keys.


def objects_in(path: Path) -> list[Map]:
    """Return the objects of a manifest. Any other path has none, and is left to the loader."""
    with suppress(OSError, RulesError), path.open("rb") as file:
        documents = read_documents(str(path), file.read(MAX_FILE_BYTES), [])
        if any(isinstance(each, Map) and "apiVersion" in each for each in documents):
            return list(_flattened(documents))
    return []


def _flattened(documents: list[Any]) -> Iterator[Map]:
    for each in documents:
        if isinstance(each, Map):
            items = each.get("items")
            yield from _flattened(items) if isinstance(items, list) else [each]


def unpack(manifest: Path, objects: list[Map], scratch: Path) -> list[Path]:
    """Write each ConfigMap that has rules to a folder, as a pod would see it. Raises RulesError."""
    folders = []
    for each in objects:
        data = each.get("data")
        if each.get("kind") != "ConfigMap" or not isinstance(data, Map):
            continue
        if any(isinstance(text, str) and _is_rules(text) for text in data.values()):
            folders.append(folder := scratch / f"{manifest.name}-{each.line}")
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
