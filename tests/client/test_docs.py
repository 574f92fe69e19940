import re
import subprocess

import pytest

from harness.processes import ROOT, wait_until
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


@pytest.fixture
def node_example(program, write):
    """Runs the Node example of docs/api.md against an instance."""
    node = program("node")
    [script] = code_blocks("docs/api.md", "js")

    def run(service, domain="shop"):
        own = script.replace("http://127.0.0.1:8080", service.http).replace('"shop"', f'"{domain}"')
        patient = own.replace('-Ms": "1000"', '-Ms": "10000"').replace("out(1000)", "out(10000)")
        return subprocess.run([node, write(patient, "login.mjs")], capture_output=True, text=True)

    return run


def test_the_node_example_prints_what_is_shown(serve, node_example):
    [session] = code_blocks("docs/api.md", "console")
    printed = node_example(serve(ROOT / "examples/rules/shop.yaml")).stdout

    # On a busy machine some seconds of the minute have passed by the sixth call.
    assert re.sub(r"in [3-5]\d s", "in 60 s", printed).splitlines() == session.splitlines()[1:]


def test_the_node_example_throws_on_a_wrong_domain(service, node_example):
    done = node_example(service, domain="shpo")

    assert (done.returncode, done.stdout) == (1, "") and "not_found" in done.stderr


def test_the_node_example_refuses_without_a_verdict(serve, node_example):
    service = serve(RULES)
    service.process.terminate()
    wait_until(lambda: service.process.poll() is not None)
    done = node_example(service)

    assert done.stdout == "retry in 1 s\n" * 6 and "no verdict" in done.stderr
