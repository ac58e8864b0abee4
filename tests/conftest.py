import gc

import pytest

pytest.register_assert_rewrite("tests.checks", "tests.densities")

from tests.checks import through_pm_sample, through_sample  # noqa: E402

# Graphs and compilers make so many objects that collecting would take a tenth of the suite's time.
gc.freeze()
gc.set_threshold(50_000)


@pytest.fixture(params=[through_pm_sample, through_sample], ids=["pm.sample", "sample"])
def fit(request):
    """Each of the two interfaces."""
    return request.param
