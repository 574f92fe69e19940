import asyncio
import inspect
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import grpc
import pytest

from ratekeeper import AsyncClient, Client
from tests.client.vendor import Vendor


class Blocking:
    """An AsyncClient with Client's manners, each call in a new event loop."""

    def __init__(self, client):
        self._client = client

    def __getattr__(self, name):
        method = getattr(self._client, name)
        assert inspect.iscoroutinefunction(method)
        return lambda *args, **kwargs: asyncio.run(method(*args, **kwargs))

    @contextmanager
    def hold(self, *args, **kwargs):
        holding = self._client.hold(*args, **kwargs)
        with asyncio.Runner() as runner:
            decision = runner.run(holding.__aenter__())
            try:
                yield decision
            finally:
                runner.run(holding.__aexit__(None, None, None))


@pytest.fixture(params=["sync", "async"])
def connect(request, stack):
    """Makes a client of either kind. Both must pass the same tests."""

    def connect(address, **options):
        options = {"domain": "test", "timeout": 10, **options}
        address = getattr(address, "grpc", address)
        client = (
            Client(address, **options)
            if request.param == "sync"
            else Blocking(AsyncClient(address, **options))
        )
        stack.callback(client.close)
        return client

    return connect


@pytest.fixture
def clock(monkeypatch):
    """The cache's clock, which stands still until a test moves it."""
    now = [time.monotonic()]
    monkeypatch.setattr("ratekeeper._base.monotonic", lambda: now[0])
    return now


@pytest.fixture
def impostor(stack):
    """Starts a gRPC server that answers every call with `answer(request, context)`."""

    def impostor(answer, credentials=None, threads=8):
        class Handler(grpc.GenericRpcHandler):
            def service(self, _):
                return grpc.unary_unary_rpc_method_handler(answer)

        server = grpc.server(ThreadPoolExecutor(threads), handlers=[Handler()])
        here = "127.0.0.1:0"
        port = (
            server.add_secure_port(here, credentials)
            if credentials
            else server.add_insecure_port(here)
        )
        server.start()
        stack.callback(server.stop, 0)
        return f"127.0.0.1:{port}"

    return impostor


@pytest.fixture
def limiter(service, stack):
    """An AsyncClient of the module's service."""
    client = AsyncClient(service.grpc, domain="test", timeout=10)
    stack.callback(client._close)
    return client


@pytest.fixture
def blocking_limiter(service, stack):
    return stack.enter_context(Client(service.grpc, domain="test", timeout=10))


@pytest.fixture
def vendor(stack):
    return stack.enter_context(closing(Vendor()))
