import pytest

from sharding_rules import mode
from sharding_rules.testing import poisoned_padding
from tests.helpers import FAST_LINKS


@pytest.fixture(autouse=True)
def poisoned():
    """Cases are divided as large programs are, and have NaN in the padding of uneven shards."""
    with poisoned_padding(), mode("resolve", machine=FAST_LINKS):
        yield
