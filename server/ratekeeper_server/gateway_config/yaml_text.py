"""Puts YAML together as text, because PyYAML cannot write the comments that explain it."""

import re
import textwrap
from collections.abc import Iterable
from importlib.resources import files
from string import Template
from typing import Final

from ratekeeper_server.text import printable

# Envoy and Kubernetes read YAML 1.1, in which these words are not text.
_PLAIN: Final = re.compile(
    r"(?!(y|n|yes|no|on|off|true|false|null)$)[a-z][a-z0-9_.-]*|\d+(\.\d+){3}", re.ASCII
)


def scalar(text: str) -> str:
    """Write any text so that YAML reads it back as that text. All users' text must pass here."""
    if _PLAIN.fullmatch(text):
        return text
    return '"' + printable(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def comment(text: str) -> str:
    lines = textwrap.wrap(printable(text), 98, break_long_words=False, break_on_hyphens=False)
    return "\n".join(f"# {line}" for line in lines)


def fill(template: str, /, **parts: str) -> str:
    """Fill in a file of templates/. A part keeps its line's indent, and empty lines go."""
    lines = []
    for line in (files(__package__) / "templates" / f"{template}.yaml").read_text().splitlines():
        content = line.lstrip()
        filled = Template(content).substitute(parts)
        lines.append(textwrap.indent(filled, line.removesuffix(content)))
    return joined(*lines)


def joined(*blocks: str) -> str:
    return "\n".join(filter(None, blocks))


def sequence(blocks: Iterable[str]) -> str:
    """Make each block an item. The comments that a block starts with stay above its dash."""
    items = []
    for block in blocks:
        body = re.sub(r"\A(#.*\n)*", "", block)
        items.append(block.removesuffix(body) + "- " + textwrap.indent(body, "  ").lstrip())
    return joined(*items)


def under(key: str, block: str) -> str:
    """Make a block the value of a key. An empty block needs no key."""
    return block and f"{key}:\n{textwrap.indent(block, '  ')}"
