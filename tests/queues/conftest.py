import pytest

from tests.support.queues import Turnstile


@pytest.fixture
def max_resident():
    """A run whose work waits is the harder case when it has left memory."""
    return 0


@pytest.fixture
def gate():
    return Turnstile()
