import pytest

pytest.register_assert_rewrite("tests.checks", "tests.densities")

from tests.checks import through_pm_sample, through_sample  # noqa: E402


@pytest.fixture(params=[through_pm_sample, through_sample], ids=["pm.sample", "sample"])
def fit(request):
    """Each of the two interfaces."""
    return request.param
