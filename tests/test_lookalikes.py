"""A function that is close to a known one near zero is sampled as written."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy.special import expit
from scipy.stats import norm, poisson

from pymc_biwls import explain
from tests.checks import assert_distribution, assert_expectation, exact_summary

PAD = 1e-10


def test_padded_link_with_a_missing_value_code(fit):
    rng = np.random.default_rng(0)
    x = rng.normal(size=200)
    x, y = np.append(x, 99), np.append(rng.logistic(size=200) < 2 * x, False)
    with pm.Model() as model:
        pm.Bernoulli("y", PAD + (1 - 2 * PAD) * pt.sigmoid(pm.Normal("b", 0, 10) * x), observed=y)
    grid = np.linspace(-2, 5, 1401)
    p = PAD + (1 - 2 * PAD) * expit(np.outer(grid, np.where(y, x, -x)))
    answer = exact_summary(grid, np.log(p).sum(axis=1) + norm.logpdf(grid, 0, 10))
    assert answer[0] > 1.5
    assert_distribution(fit(model).posterior["b"], *answer)


def test_floor_under_a_variance(fit):
    y = 1.5e-6 * np.random.default_rng(0).normal(size=200)
    with pm.Model() as model:
        pm.Normal("y", 0, pt.sqrt(pm.HalfNormal("s") ** 2 + 1e-12), observed=y)
    grid = np.linspace(0, 3e-6, 1001)
    height = norm.logpdf(y, 0, np.hypot(grid, 1e-6)[:, None]).sum(axis=1)
    assert_distribution(fit(model).posterior["s"], *exact_summary(grid, height))


def test_background_rate(fit):
    y = np.random.default_rng(0).poisson(8, 100)
    with pm.Model() as model:
        pm.Poisson("y", 1e12 * pt.exp(pm.Normal("a", 0, 30)) + 5, observed=y)
    grid = np.linspace(-28, -25, 1001)
    height = poisson.logpmf(y, 1e12 * np.exp(grid[:, None]) + 5).sum(axis=1)
    answer = exact_summary(grid, height + norm.logpdf(grid, 0, 30))
    assert_distribution(fit(model).posterior["a"], *answer)


def test_absolute_distance(fit):
    rng = np.random.default_rng(0)
    x, group = rng.uniform(20, 80, 300), np.arange(300) % 5
    y = abs(x - 35) + rng.normal(size=300)
    with pm.Model() as model:
        u = pm.Normal("u", pm.Normal("mu", 0, 50), pm.HalfNormal("tau"), shape=5)
        pm.Normal("y", abs(x - u[group]), 1, observed=y)
    grid = np.linspace(34, 36, 401)
    pooled, _, _ = exact_summary(grid, norm.logpdf(y, abs(x - grid[:, None])).sum(axis=1))
    assert_expectation(fit(model).posterior["u"].mean(axis=-1), pooled, slack=0.02)


def test_cumulative_probabilities_floored_by_a_switch(fit):
    rng, cuts = np.random.default_rng(0), np.array([-1.0, 1.0])
    x = rng.normal(size=200)
    y = np.append(np.searchsorted(cuts, 2 * x + rng.logistic(size=200)), 0)
    x = np.append(x, 99)
    with pm.Model() as model:
        below = pt.sigmoid(cuts - pm.Normal("b", 0, 10) * x[:, None])
        below = pt.switch(below < PAD, PAD * np.array([1, 2]), below)
        p = pt.diff(pt.concatenate([np.zeros((201, 1)), below, np.ones((201, 1))], axis=1), axis=1)
        pm.Categorical("y", p, observed=y)
    grid = np.linspace(0.5, 4, 701)
    below = expit(cuts - grid[:, None, None] * x[:, None])
    p = np.diff(np.where(below < PAD, PAD * np.array([1, 2]), below), prepend=0, append=1)
    height = np.log(p[:, np.arange(201), y]).sum(axis=1) + norm.logpdf(grid, 0, 10)
    assert_distribution(fit(model).posterior["b"], *exact_summary(grid, height))


@pytest.mark.parametrize(
    ("inverse_link", "link"),
    [
        (lambda eta: 1 / (1 + pt.exp(-eta)), "logit"),
        (lambda eta: pt.exp(eta) / (1 + pt.exp(eta)), "logit"),
        (lambda eta: pt.exp(-pt.softplus(-eta)), "logit"),
        (lambda eta: (1 + pt.tanh(eta)) / 2, "logit"),
        (lambda eta: 0.5 * pt.erfc(-eta / np.sqrt(2)), "probit"),
        (lambda eta: 1 - pt.exp(-pt.exp(eta)), "cloglog"),
        (lambda eta: pt.sigmoid(eta) * (1 - 1e-13), "its own"),
        (lambda eta: pt.sigmoid(500 * pt.tanh(eta / 500)), "its own"),
        (lambda eta: pt.sigmoid(abs(eta + 300) - 300), "its own"),
        (lambda eta: pt.sigmoid(pt.switch(eta > 1e6, 1e6, eta)), "its own"),
    ],
)
def test_only_what_is_proved_gets_a_built_in_link(inverse_link, link):
    with pm.Model():
        pm.Bernoulli("y", inverse_link(pm.Normal("b") * np.arange(4.0)), observed=[1, 0, 1, 1])
        assert explain().likelihoods["link"].tolist() == [link]
