"""Censored, truncated and hurdle forms sample rightly, with their shapes."""

import pytest

from tests.checks import assert_distribution, quadrature, through_pm_sample, through_sample
from tests.wrappers import WRAPPED, wrapped_model

QUICK = ["Censored Poisson", "Censored Gamma", "hurdle NegativeBinomial", "logaddexp", "xlogy"]


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.long) for x in WRAPPED]
)
def test_posterior_matches_quadrature(name):
    model = wrapped_model(name)
    for fit in (through_sample, through_pm_sample):
        posterior = fit(model, 2000).posterior
        for variable, summary in quadrature(wrapped_model, name).items():
            assert_distribution(posterior[variable], *summary)
