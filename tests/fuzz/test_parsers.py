import random

import pytest

from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_random_bytes(name, no_leaks):
    source = random.Random(0)
    accepted = sum(TARGETS[name](source.randbytes(200)) for _ in range(4000))
    assert 20 < accepted < 3980
