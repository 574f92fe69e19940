"""Reads WSGI's environ."""

from typing import Any
from urllib.parse import quote_from_bytes
from wsgiref.types import WSGIEnvironment

from ratekeeper._request_attributes import INNER_PATH, Wanted


def read_environ(environ: WSGIEnvironment, wanted: Wanted, own_prefix: str = "") -> dict[str, Any]:
    """Return a request's attributes. `own_prefix` is a mount that SCRIPT_NAME may not show."""
    if (names := wanted.wsgi_headers) is None:
        fields = [
            (key.removeprefix("HTTP_").replace("_", "-").lower(), _raw(value))
            for key, value in environ.items()
            if key.startswith("HTTP_") or key == "CONTENT_TYPE"
        ]
    else:
        fields = [(name, _raw(environ[key])) for key, name in names.items() if key in environ]
    sent = wanted.attributes(environ.get("REMOTE_ADDR"), environ["REQUEST_METHOD"], fields)
    if wanted.path:
        prefix, inner = environ.get("SCRIPT_NAME", ""), environ.get("PATH_INFO", "")
        sent["path"] = wanted.target(_quoted(prefix + inner), _raw(environ.get("QUERY_STRING", "")))
        if wanted.inner_paths and (prefix or own_prefix):
            others = [each for each in dict.fromkeys(["", own_prefix]) if each != prefix]
            sent[INNER_PATH] = [_quoted(each + inner or "/") for each in others]
    return sent


def _raw(text: str) -> bytes:
    return text.encode("latin-1", "backslashreplace")  # WSGI's strings stand for bytes.


def _quoted(path: str) -> bytes:
    return quote_from_bytes(_raw(path)).encode()
