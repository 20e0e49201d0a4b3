import pytest


@pytest.fixture(autouse=True, scope="module")
def shorten_frontier(shorten_frontier):
    """Apply the parent directory's fixture to every test here, none of which depends on it."""
