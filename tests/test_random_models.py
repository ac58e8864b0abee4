"""A random model is refused with a reason, or read as PyMC's own log density, near and far."""

import pytest

from tests.densities import compiled, interpreted, is_right_or_refused
from tests.random_models import random_model

BATCH = 20


def check_batch(read, first, count=BATCH):
    taken = 0
    for seed in range(first, first + count):
        try:
            taken += is_right_or_refused(read, random_model(seed))
        except AssertionError as failure:
            raise AssertionError(f"seed {seed}: {failure}") from failure
    assert taken > 0.7 * count


@pytest.mark.parametrize("first", range(0, 2000, BATCH))
@pytest.mark.long
def test_thousands(first):
    check_batch(interpreted, first)


@pytest.mark.parametrize("first", range(3000, 3100, BATCH))
@pytest.mark.long
def test_a_hundred_compiled(first):
    check_batch(compiled, first)


@pytest.mark.parametrize("first", [4000])
def test_some(first):
    check_batch(interpreted, first)
