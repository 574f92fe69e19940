import pytest

from ratekeeper_server.rules.loader import load


@pytest.fixture
def domain(write):
    """Compiles limits named l0, l1 and so on, given the rest of each one's settings."""

    def domain(*limits, head=""):
        lines = [f"  - {{name: l{n}, rate: 1/s, {each}}}" for n, each in enumerate(limits)]
        return load([write("\n".join(["domain: d", head, "limits:", *lines]))]).domains[b"d"]

    return domain
