import pytest

from sharding_rules.testing import poisoned_padding


@pytest.fixture(autouse=True)
def poisoned():
    """Whatever a case shards unevenly has NaN in its padding."""
    with poisoned_padding():
        yield
