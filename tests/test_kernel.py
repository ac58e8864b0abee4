"""The kernel's graphs against the formulas, computed independently with SciPy."""

import numpy as np
import pymc as pm
import pytest
from scipy.special import expit, log_expit
from scipy.stats import multivariate_normal

from pymc_biwls import BIWLSMetropolis
from pymc_biwls.benchmark.regressions import REGRESSIONS
from pymc_biwls.chain import Chain
from pymc_biwls.mcmc.transition import Plan, run_transitions
from tests.checks import logistic_data, through_sample

X, Y = logistic_data(rows=25)
MEAN, COVARIANCE = np.array([0.5, 0.0, -0.5]), 3 * np.eye(3) + 1


def log_f(beta):
    return log_expit((2 * Y - 1) * (X @ beta)).sum() + multivariate_normal(MEAN, COVARIANCE).logpdf(
        beta
    )


def gamerman_proposal(beta):
    p = expit(X @ beta)
    weights = p * (1 - p)
    working = X @ beta + (Y - p) / weights
    prior_precision = np.linalg.inv(COVARIANCE)
    covariance = np.linalg.inv(prior_precision + X.T @ (weights[:, None] * X))
    return multivariate_normal(
        covariance @ (prior_precision @ MEAN + X.T @ (weights * working)), covariance
    )


def start(proposal):
    """A chain, and the map from its coordinates to β."""
    with pm.Model():
        pm.Bernoulli("y", logit_p=X @ pm.MvNormal("beta", MEAN, COVARIANCE), observed=Y)
        posterior = BIWLSMetropolis(proposal=proposal).posterior
    chain = Chain(posterior, posterior.initial_point, np.random.default_rng(0))
    return chain.walk, lambda x: posterior.coordinates.to_values(x[None], {})["beta"][0]


def test_textbook_ratio_matches_scipy_and_is_antisymmetric():
    chain, to_beta = start("gamerman")
    for x, x_star in 0.4 * np.random.default_rng(0).standard_normal((5, 2, 3)):
        here, there = chain.state_at(x), chain.state_at(x_star)
        beta, star = to_beta(x), to_beta(x_star)
        expected = log_f(star) - log_f(beta)
        expected += gamerman_proposal(star).logpdf(beta) - gamerman_proposal(beta).logpdf(star)
        np.testing.assert_allclose(to_beta(here.mean), gamerman_proposal(beta).mean)
        assert chain.log_ratio(here, there) == pytest.approx(expected)
        assert chain.log_ratio(there, here) == pytest.approx(-expected)


def test_one_substep_is_gamermans_step_with_held_weights():
    chain, to_beta = start("auto")
    root, rng = chain.whitened.metric.root.matrix, np.random.default_rng(0)

    def held_proposal(x):
        gradient = [
            (log_f(to_beta(x + h)) - log_f(to_beta(x - h))) / 2e-6 for h in 1e-6 * np.eye(3)
        ]
        return multivariate_normal(x + root @ root.T @ gradient, root @ root.T)

    ratios = []
    for noise in rng.standard_normal((8, 3)):
        x = chain.coordinates.copy()
        plan = Plan(*(np.array([x]) for x in (noise, np.pi / 2, 1, -np.inf, 0)))
        batch = run_transitions(chain.whitened, chain.state, plan)
        star = batch.coordinates[0]
        np.testing.assert_allclose(star, held_proposal(x).mean + root @ noise, atol=1e-6)
        log_ratio = log_f(to_beta(star)) - log_f(to_beta(x))
        ratios.append(log_ratio + held_proposal(star).logpdf(x) - held_proposal(x).logpdf(star))
        assert batch.statistics[0, 0] == pytest.approx(min(1, np.exp(ratios[-1])), abs=1e-5)
    assert min(ratios) < 0


@pytest.mark.parametrize(("case", "rate"), [("pima", 0.73), ("wells", 0.96)])
def test_textbook_acceptance_rate(case, rate):
    idata = through_sample(REGRESSIONS[case].build(), 2000, proposal="gamerman", tune=50)
    assert idata.sample_stats["accept"].mean() == pytest.approx(rate, abs=0.03)
