"""The notice of an unknown domain offers the name that was probably meant."""

import httpx

from harness.processes import wait_until
from tests.calls import passes

RULES = "{domain: shop, limits: [{name: all, rate: 5/d}]}"


def test_envoy_is_offered_a_near_domain_and_no_far_one(serve):
    service = serve(RULES)
    assert all(passes(service, "user=kim", domain=name) for name in ("shpo", "shpo", "billing"))

    wait_until(lambda: "`billing`; no rules have it, so all pass\n" in service.log)
    assert service.log.count("`shpo`; no rules have it, so all pass; did you mean `shop`?") == 1


def test_a_gateway_that_asks_by_http_is_offered_one_only_in_the_log(serve):
    service = serve(RULES)
    reply = httpx.get(f"{service.http}/check/shpo")

    assert reply.is_error and "shop" not in reply.text
    wait_until(lambda: "has the domain `shpo`; did you mean `shop`?" in service.log)
