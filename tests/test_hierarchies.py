"""Centred effects that are not Normal, whose joint density rises for ever towards no variation."""

import numpy as np
import pymc as pm
import pytest
from scipy.stats import betabinom, halfcauchy, nbinom, norm, pareto, skewnorm

from tests.checks import assert_distribution, exact_summary

COUNTS = np.array([1, 9, 4, 3, 12, 6, 2, 5, 7, 0, 8, 4])
LOG_K = np.linspace(-4, 16, 2001)
K = np.exp(LOG_K)[:, None]
HYPERPRIORS = {
    "Pareto": (lambda: pm.Pareto("k", 1.5, 1), pareto(1.5)),
    "HalfCauchy": (lambda: pm.HalfCauchy("k", 10), halfcauchy(scale=10)),
}


def beta_effects(k):
    p = pm.math.clip(pm.Beta("p", 0.25 * k, 0.75 * k, shape=12), 1e-9, 1 - 1e-9)
    pm.Binomial("y", 20, p, observed=COUNTS)
    return betabinom(20, 0.25 * K, 0.75 * K)


def gamma_effects(k):
    pm.Poisson("y", 5 * pm.Gamma("frailty", k, k, shape=12), observed=COUNTS)
    return nbinom(K, K / (K + 5))


@pytest.mark.parametrize(
    ("effects", "hyperprior"), [(beta_effects, "Pareto"), (gamma_effects, "HalfCauchy")]
)
def test_concentration_has_its_marginal_posterior(effects, hyperprior, fit):
    variable, prior = HYPERPRIORS[hyperprior]
    with pm.Model() as model:
        marginal = effects(variable())
    height = marginal.logpmf(COUNTS).sum(axis=1) + prior.logpdf(K[:, 0]) + LOG_K
    assert_distribution(np.log(fit(model, 2000).posterior["k"]), *exact_summary(LOG_K, height))


def test_a_signed_shape_that_multiplies_the_residual(fit):
    y = skewnorm(3).ppf((np.arange(30) + 0.5) / 30)
    with pm.Model() as model:
        pm.SkewNormal("y", mu=pm.Normal("a", 0, 0.1), alpha=pm.Normal("alpha", 0, 2), observed=y)
    alpha, a = np.linspace(-3, 10, 521), np.linspace(-0.6, 0.6, 61)[:, None]
    height = sum(skewnorm.logpdf(y_i, alpha, a) for y_i in y) + norm.logpdf(a, 0, 0.1)
    height = np.logaddexp.reduce(height) + norm.logpdf(alpha, 0, 2)
    assert_distribution(fit(model, 2000).posterior["alpha"], *exact_summary(alpha, height))
