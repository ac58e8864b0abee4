"""Every mode that matters is found and gets its weight, and a chain finds its way from anywhere."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy.special import logsumexp
from scipy.stats import cauchy, norm, poisson
from scipy.stats import t as student

from pymc_biwls import BIWLSMetropolis, UnsupportedModelError
from tests.checks import QUIET, assert_distribution, assert_expectation, exact_summary


def assert_weighs(draws, grid, height, divide):
    """The share of the draws beyond `divide`, and their distribution."""
    share = np.exp(logsumexp(height[grid > divide]) - logsumexp(height))
    assert 0.05 < share < 0.95
    assert_expectation(draws > divide, share)
    assert_distribution(draws, *exact_summary(grid, height))


def test_outliers_with_leverage(fit):
    rng = np.random.default_rng(1)
    x = np.append(rng.normal(size=100), rng.normal(10, 0.3, 10))
    y = np.append(x[:100], np.full(10, -5)) + rng.normal(0, 0.3, 110)
    with pm.Model() as model:
        mu = pm.Normal("a", 0, 5) + pm.Normal("b", 0, 5) * x
        pm.StudentT("y", nu=3, mu=mu, sigma=pm.HalfNormal("s", 2), observed=y)
    grid = np.linspace(-1, 1.3, 231)
    a, b, s = np.ix_(np.linspace(-0.6, 0.6, 31), grid, np.linspace(0.15, 1.5, 46))
    height = sum(student.logpdf(y_i, 3, a + b * x_i, s) for x_i, y_i in zip(x, y, strict=True))
    height += norm.logpdf(a, 0, 5) + norm.logpdf(b, 0, 5) + norm.logpdf(s, 0, 2)
    answer = exact_summary(grid, logsumexp(height, axis=(0, 2)))
    assert answer[0] > 0.9
    assert_distribution(fit(model).posterior["b"], *answer)


def two_peaks(grid):
    return np.logaddexp(norm.logpdf(grid, -2, 0.2), norm.logpdf(grid, 2, 0.2))


@pytest.mark.parametrize("proposal", ["auto", "gamerman"])
def test_two_peaked_prior(fit, proposal):
    y, grid = np.array([0.3, -0.2, 0.1]), np.linspace(-4, 4, 1601)
    with pm.Model() as model:
        pm.Normal("y", pm.NormalMixture("mu", w=[0.5, 0.5], mu=[-2, 2], sigma=0.2), 3, observed=y)
    height = two_peaks(grid) + norm.logpdf(y, grid[:, None], 3).sum(axis=1)
    assert_weighs(fit(model, proposal=proposal).posterior["mu"], grid, height, 0)


def test_each_element_has_two_peaks_or_too_many_are_refused(fit):
    def build(y):
        with pm.Model() as model:
            mu = pm.NormalMixture("mu", w=[0.5, 0.5], mu=[-2, 2], sigma=0.2, shape=len(y))
            pm.Normal("y", mu, 3, observed=y)
        return model

    y, grid = np.array([-2.0, 0.0, 3.0]), np.linspace(-4, 4, 1601)
    draws = fit(build(y)).posterior["mu"]
    for k in range(3):
        assert_weighs(draws[..., k], grid, two_peaks(grid) + norm.logpdf(y[k], grid, 3), 0)
    with pytest.raises(UnsupportedModelError, match=r"separate modes.* mu\["):
        fit(build(np.zeros(12)))


@pytest.mark.parametrize("y", [2.6, 3.7], ids=["a shoulder", "a second peak"])
def test_narrow_cauchy_prior_against_the_data(y, fit):
    with pm.Model() as model:
        pm.Normal("y", pm.Cauchy("b", 0, 0.01), 1, observed=[y])
    grid = np.linspace(-4, 10, 28_001)
    height = cauchy.logpdf(grid, 0, 0.01) + norm.logpdf(y, grid)
    assert_weighs(fit(model, 2000).posterior["b"], grid, height, 0.25)


def test_prior_and_data_in_conflict_under_unknown_noise(fit):
    y = 11.5 + 0.3 * norm.ppf((np.arange(12) + 0.5) / 12)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("b", 0, 1.3), pm.HalfNormal("s", 20), observed=y)
    grid, log_s = np.linspace(-6, 14, 2001), np.linspace(-3, 5, 401)[:, None]
    height = sum(norm.logpdf(y_i, grid, np.exp(log_s)) for y_i in y) + norm.logpdf(grid, 0, 1.3)
    height = logsumexp(height + norm.logpdf(np.exp(log_s), 0, 20) + log_s, axis=0)
    assert_weighs(fit(model, 2000).posterior["b"], grid, height, 9)


def test_a_mode_that_only_initvals_lead_to(fit):
    with pm.Model() as model:
        b = pm.Normal("b", 0, 1e4)
        pm.Normal("y", b, 1e4, observed=[0.0, 0.0])
        pm.Potential("peaks", pt.logaddexp(-0.5 * b**2, -0.5 * (b - 777) ** 2))
    draws = fit(model, initvals={"b": 770.0}).posterior["b"]
    assert_expectation(draws > 400, 1 / (1 + np.exp(1.5e-8 * 777**2)))


@pytest.mark.parametrize("start", [-30.0, 0.0, 30.0])
@pytest.mark.parametrize("tune", [0, 100])
def test_a_chain_finds_its_way_from_the_point_given(start, tune):
    y, grid = np.random.default_rng(0).poisson(400, 200), np.linspace(5.9, 6.1, 2001)
    with pm.Model():
        pm.Poisson("y", pt.exp(pm.Normal("a", 0, 10)), observed=y)
        step, options = (
            BIWLSMetropolis(start_at_mode=False),
            {"cores": 1, "random_seed": 1, **QUIET},
        )
        idata = pm.sample(step=step, initvals={"a": start}, tune=tune, chains=2, **options)
    height = poisson.logpmf(y, np.exp(grid[:, None])).sum(axis=1) + norm.logpdf(grid, 0, 10)
    assert_distribution(idata.posterior["a"], *exact_summary(grid, height))
