"""Reads ASGI's scope, and adds to its messages."""

from collections.abc import Iterable, MutableMapping, Sequence
from typing import Any, Final
from urllib.parse import quote

from ratekeeper._request_attributes import INNER_PATH, Wanted
from ratekeeper._tightest import LIMIT_HEADERS, tightest_headers, with_tighter
from ratekeeper._types import Decision

type Scope = MutableMapping[str, Any]
type RawHeaders = list[tuple[bytes, bytes]]

_LIMIT_HEADERS: Final = frozenset(name.encode() for name in LIMIT_HEADERS)


def read_scope(scope: Scope, wanted: Wanted, own_prefix: str = "") -> dict[str, Any]:
    """Return a request's attributes. `own_prefix` takes the place of the scope's `root_path`."""
    if (names := wanted.asgi_headers) is None:
        fields = [(name.decode("latin-1").lower(), value) for name, value in scope["headers"]]
    else:
        fields = [
            (name, text) for raw, text in scope["headers"] if (name := names.get(raw.lower()))
        ]
    peer = scope.get("client")
    sent = wanted.attributes(peer[0] if peer else None, scope.get("method", "GET"), fields)
    if wanted.path:
        # Some servers leave the query in the raw path.
        path = (scope.get("raw_path") or _quoted(scope["path"])).partition(b"?")[0]
        target = wanted.target(path, scope.get("query_string", b""))
        if wanted.inner_paths and (own_prefix or scope.get("root_path")):
            sent.update(_mounted_paths(scope, target, own_prefix))
        else:
            sent["path"] = target
    return sent


def _mounted_paths(scope: Scope, target: bytes, own_prefix: str) -> dict[str, Any]:
    """Return a request's whole path, and what the applications that it has entered call it.

    The path as it arrived comes first, so a rule that fits several takes its parameters from that.
    """
    path, root = scope["path"], scope.get("root_path", "")
    # Starlette adds each mount to `root_path`, and keeps the first value under the other key.
    roots = [each.rstrip("/") for each in (own_prefix, scope.get("app_root_path", ""), root)]
    roots = [each for each in roots if each]
    inner = [path[len(each) :] or "/" for each in roots if f"{path}/".startswith(f"{each}/")]
    if inner or not roots:
        return {"path": target, INNER_PATH: [_quoted(each) for each in dict.fromkeys(inner)]}
    # A proxy has taken the prefix off. The route answers with it too, so both share a bucket.
    return {INNER_PATH: target.partition(b"?")[0], "path": _quoted(roots[0]) + target}


def _quoted(path: str) -> bytes:
    return quote(path, errors="replace").encode()


def encoded(headers: Iterable[tuple[str, str]]) -> RawHeaders:
    return [(name.lower().encode(), value.encode()) for name, value in headers]


def with_limit_headers(headers: RawHeaders, decisions: Sequence[Decision]) -> RawHeaders:
    """Return a response's headers with those of the tightest limit, once."""
    ours = tightest_headers(decisions)
    for name, _ in headers:
        if name.lower() in _LIMIT_HEADERS:
            own = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in headers]
            return [
                (name.lower().encode("latin-1"), value.encode("latin-1", "replace"))
                for name, value in with_tighter(own, ours)
            ]
    return headers + encoded(ours)
