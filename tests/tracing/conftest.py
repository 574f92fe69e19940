import pytest

from harness.collector import collector


@pytest.fixture
def receiver(stack):
    return stack.enter_context(collector())
