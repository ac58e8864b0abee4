import pytest

from tests.checks import through_pm_sample, through_sample


@pytest.fixture(params=[through_pm_sample, through_sample], ids=["pm.sample", "sample"])
def fit(request):
    """Each of the two interfaces."""
    return request.param
