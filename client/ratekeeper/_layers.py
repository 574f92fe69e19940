"""Looks into the application that a middleware wraps, and imports no framework to do so."""

import sys
from collections.abc import Iterator
from typing import Any, Final

_LINKS: Final = "__self__", "app", "_app", "application"
_MAX_DEPTH: Final = 64


def layers_of(app: Any) -> Iterator[Any]:
    """Yield an application and those that it wraps, as far as they keep them under usual names."""
    seen: set[int] = set()
    while app is not None and id(app) not in seen and len(seen) < _MAX_DEPTH:
        seen.add(id(app))
        yield app
        app = next((inner for name in _LINKS if (inner := getattr(app, name, None))), None)


def loaded_class(module: str, name: str) -> Any:
    """Return a framework's class for `isinstance`. If it is not loaded, nothing is of it."""
    return getattr(sys.modules.get(module), name, ())


def django_setting(name: str) -> Any:
    """Return one of Django's settings, or None if this process does not run Django."""
    settings = getattr(sys.modules.get("django.conf"), "settings", None)
    return getattr(settings, name, None) if settings is not None and settings.configured else None


def own_prefix(app: Any) -> str:
    """Return where an application is set to be mounted, which its requests do not yet say."""
    for layer in layers_of(app):
        if isinstance(layer, loaded_class("fastapi", "FastAPI")):
            return str(layer.root_path or "").rstrip("/")
    return str(django_setting("FORCE_SCRIPT_NAME") or "").rstrip("/")
