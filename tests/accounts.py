"""The rules of docs/accounts.md, and short ways to use their accounts."""

import httpx

from tests.calls import check
from tests.docs import code_blocks

RULES = code_blocks("docs/accounts.md", "yaml")[0]
KEY = "header:x-api-key"


def post(service, operation, **fields):
    response = httpx.post(f"http://{service.admin}/api/{operation}", json=fields)
    assert response.status_code == 200, response.text
    return response.json()


def set_account(service, key, **attributes):
    return post(service, "account_set", domain="saas", attributes={KEY: key, **attributes})


def spend(service, key, cost=1):
    return check(service, f"{KEY}={key}", domain="saas", cost=cost)


def monthly(service, key):
    """The size of the caller's monthly quota, and what is left of it."""
    asked = {"domain": "saas", "attributes": {KEY: key}, "limit": "monthly"}
    [state] = post(service, "inspect", **asked)["limits"]
    return state["size"], state["remaining"]
