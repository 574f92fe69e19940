import pytest

from tests.docs import code_blocks

RULES = "domain: shop\nlimits: [{name: tokens, per: user, rate: 10000/d}]"
PAGES = "README.md", "docs/client.md", "docs/frameworks.md", "docs/budgets.md"
BLOCKS = [block for page in PAGES for block in code_blocks(page, "python")]


@pytest.mark.parametrize("block", BLOCKS, ids=range(len(BLOCKS)))
def test_the_examples_run(service, block):
    names = {"__name__": "example"}
    exec(block.replace("127.0.0.1:8081", service.grpc).replace("timeout=0.1", "timeout=10"), names)

    if "estimated" in names:
        assert names["limiter"].check({"user": "42"}, cost=0).remaining == pytest.approx(
            8764, abs=3
        )
