"""Every public name of the client has a docstring, where an editor looks for it.

A linter would miss most of them, since it takes the modules that define them to be private.
"""

import ast
import inspect
import re
from importlib import import_module
from itertools import zip_longest

import pytest

from ratekeeper import AsyncClient, Client
from ratekeeper._vendors.pacer import Options, Pacer
from ratekeeper.httpx import AsyncPacedTransport, PacedTransport
from ratekeeper.requests import PacedAdapter

MODULES = "", ".asgi", ".wsgi", ".fastapi", ".django", ".httpx", ".requests", ".testing"


def public_things(module):
    own = [n for n, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__]
    return [getattr(module, n) for n in getattr(module, "__all__", own) if not n.startswith("_")]


def undocumented(statements):
    """Yield the public classes, functions and fields among these that have no docstring."""
    for node, following in zip_longest(statements, statements[1:]):
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            is_public = not node.name.startswith("_") or node.name == "__init__"
            if is_public and not ast.get_docstring(node):
                yield node.name
            if isinstance(node, ast.ClassDef) or node.name == "__init__":
                yield from (f"{node.name}.{name}" for name in undocumented(node.body))
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.target if isinstance(node, ast.AnnAssign) else node.targets[0]
            has_text = isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant)
            is_field = node.col_offset == 4 or ast.unparse(target).startswith("self.")
            name = ast.unparse(target).removeprefix("self.")
            if is_field and not (name.startswith("_") or has_text):
                yield name


@pytest.mark.parametrize("name", MODULES)
def test_every_public_name_has_a_docstring(name):
    module = import_module(f"ratekeeper{name}")
    ours = [
        each
        for thing in public_things(module)
        for each in (thing.__mro__ if inspect.isclass(thing) else [thing])
        if inspect.isclass(each) or inspect.isfunction(each)
        if each.__module__.startswith("ratekeeper")
    ]
    assert module.__doc__ and ours
    sources = [ast.parse(inspect.getsource(each)) for each in ours]
    assert [name for source in sources for name in undocumented(source.body)] == []


@pytest.mark.parametrize("name", [name for name in vars(Client) if not name.startswith("_")])
def test_both_clients_describe_a_method_alike(name):
    """An editor follows no reference, so each client has the whole text."""
    awaited = getattr(AsyncClient, name).__doc__.replace("an `async with`", "a `with`")
    assert awaited.split() == getattr(Client, name).__doc__.split()


@pytest.mark.parametrize("paced", [PacedTransport, AsyncPacedTransport, PacedAdapter])
def test_a_paced_transport_states_each_option_with_its_true_default(paced):
    stated = dict(re.findall(r"^(\w+): (.*(?:\n    .*)*)", inspect.getdoc(paced.__init__), re.M))
    assert set(Options.__annotations__) <= set(stated)
    for name in set(Options.__annotations__) - {"attributes", "max_wait"}:
        default = getattr(Pacer, name)
        shown = list(default) if isinstance(default, tuple) else default
        assert stated[name].endswith(f"The default is {shown}.")
