"""Censored, truncated and hurdle forms sample rightly, with their shapes."""

import numpy as np
import pymc as pm
import pytest

from pymc_biwls import explain
from tests.checks import (
    assert_distribution,
    assert_read_exactly,
    quadrature,
    quick,
    through_pm_sample,
    through_sample,
)
from tests.wrappers import WRAPPED, wrapped_model

QUICK = ["Censored Poisson", "hurdle NegativeBinomial", "logaddexp", "xlogy"]


@pytest.mark.parametrize("name", quick(WRAPPED, *QUICK))
def test_posterior_matches_quadrature(name):
    model = wrapped_model(name)
    for fit in (through_sample, through_pm_sample):
        posterior = fit(model, 2000).posterior
        for variable, summary in quadrature(wrapped_model, name).items():
            assert_distribution(posterior[variable], *summary)


def test_a_continuous_hurdle_is_two_regressions():
    x = np.linspace(-1, 1, 30)
    with pm.Model() as model:
        b = pm.Normal("b", shape=4)
        psi, mean = pm.math.sigmoid(b[0] + b[1] * x), b[2] + b[3] * x
        outcomes = np.exp(np.sin(9 * x)) * (np.arange(30) % 3 > 0)
        pm.HurdleLogNormal("y", psi, mean, pm.HalfNormal("sigma"), observed=outcomes)
    found = explain(model).likelihoods
    assert found[["family", "rows"]].values.tolist() == [["LogNormal", 20], ["Bernoulli", 30]]
    assert_read_exactly(model)
