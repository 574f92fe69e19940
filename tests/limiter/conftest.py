from contextlib import ExitStack

import httpx
import pytest
import redis

from harness.servers import ratekeeper
from harness.topologies import local_cluster


@pytest.fixture(scope="module", params=["single", "cluster"])
def instance_and_nodes(request, redis_url, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    (folder / "rules.yaml").write_text(request.module.RULES)
    with ExitStack() as stack:
        is_cluster = request.param == "cluster"
        urls = stack.enter_context(local_cluster(folder)) if is_cluster else [redis_url]
        service = stack.enter_context(ratekeeper(folder, "rules.yaml", "--redis", urls[0]))
        yield service, [stack.enter_context(redis.Redis.from_url(url)) for url in urls]


@pytest.fixture
def on_any_topology(instance_and_nodes, db):
    """An instance that serves the module's RULES from an empty Redis, and then from a cluster."""
    service, nodes = instance_and_nodes
    for node in nodes:
        node.flushall()
    httpx.post(f"http://{service.admin}/api/override_list", json={})  # It reads them afresh.
    return service
