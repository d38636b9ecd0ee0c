import pytest

from tests.console.site import Console


@pytest.fixture
def console():
    """A console on one policy, and a visitor who has signed in to it."""
    return Console().signed_in()
