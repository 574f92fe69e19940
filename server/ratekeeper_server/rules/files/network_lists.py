"""Files with one address or network on each line."""

import re
from collections.abc import Iterator
from typing import Final

from ratekeeper_server.rules.problems import Problem, RulesError
from ratekeeper_server.rules.values.addresses import Network, network

_COMMENT: Final = re.compile(r"[#;]")


def read_networks(file: str, content: bytes) -> Iterator[Network]:
    for line, raw in enumerate(content.splitlines(), 1):
        try:
            text = _COMMENT.split(raw.decode("utf-8-sig", "replace"), maxsplit=1)[0].strip()
            if "\0" in text:
                raise ValueError("save the file as UTF-8")
            if text:
                yield network(text)
        except ValueError as error:
            raise RulesError(Problem(file, line, str(error))) from None
