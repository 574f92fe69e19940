"""Turns a control plane's resources into a rule file, which the one compiler then judges."""

import os
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Final

import yaml
from google.protobuf import json_format
from google.protobuf.any_pb2 import Any as Resource
from google.protobuf.message import DecodeError

from ratekeeper.v1.xds_pb2 import RateLimitConfig
from ratekeeper_server.rules.files.sources import Sources
from ratekeeper_server.rules.loader import Loader
from ratekeeper_server.rules.problems import RulesError
from ratekeeper_server.text import quoted

TYPE_URL: Final = "type.googleapis.com/ratelimit.config.ratelimit.v3.RateLimitConfig"
_MOST_PROBLEMS: Final = 10


class Rejected(Exception):
    """A set of resources is not good rules. The control plane is told this message."""


def install(resources: Sequence[Resource], sources: Sources) -> None:
    """Make these the whole of the rules, in one step. Raises Rejected, and then changes nothing."""
    named = [_document(position, each) for position, each in enumerate(resources, 1)]
    [folder] = sources.paths
    candidate = Path(folder, ".candidate.yaml")  # A hidden file is not read with its folder.
    candidate.write_bytes(b"".join(text for _, text in named))
    try:
        Loader(replace(sources, paths=[candidate])).load()
    except RulesError as error:
        starts = list(accumulate((text.count(b"\n") for _, text in named[:-1]), initial=1))
        causes = [
            f"{named[bisect_right(starts, each.line) - 1][0]}: {each.message}"
            if each.line
            else each.message
            for each in error.problems[:_MOST_PROBLEMS]
        ]
        raise Rejected("; ".join(causes).replace(str(candidate), "this set")) from None
    os.replace(candidate, folder / "xds.yaml")


def _document(position: int, resource: Resource) -> tuple[str, bytes]:
    """Return what to call a resource, and its YAML. Its fields are spelt as a rule file's keys."""
    if resource.type_url != TYPE_URL:
        raise Rejected(f"resource {position} is a {resource.type_url}, not a RateLimitConfig")
    try:
        config = RateLimitConfig.FromString(resource.value)
        fields = json_format.MessageToDict(config, preserving_proto_field_name=True)
    except (DecodeError, json_format.Error, ValueError) as error:
        raise Rejected(f"resource {position} cannot be read: {error}") from None
    name = fields.pop("name", "") or config.domain
    fields.setdefault("descriptors", [])  # This key tells the rule form.
    text = yaml.dump(fields, Dumper=yaml.CSafeDumper, explicit_start=True, encoding="utf-8")
    return f"resource {quoted(name) if name else position}", text
