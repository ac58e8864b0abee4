"""Skewed coordinates, weights that follow the noise, and paths that are cut again."""

import numpy as np
import pymc as pm
import pytest
from scipy.special import digamma, polygamma
from scipy.stats import gamma, halfnorm, norm

from pymc_biwls import BIWLSMetropolis
from pymc_biwls.density.density import Density
from pymc_biwls.geometry.warp import Warp
from pymc_biwls.geometry.whitening import Whitened
from pymc_biwls.mcmc.held import HeldWalk, Scheme
from tests.checks import assert_distribution, exact_summary, through_sample

GROUP = np.arange(60) % 10
Y = np.random.default_rng(0).standard_normal(60)


def whitened_at_mode(model):
    posterior = BIWLSMetropolis(model=model).posterior
    return Whitened(Density(posterior.layout, {}), posterior.modes[0].metric)


def one_factor(noise):
    with pm.Model() as model:
        effects = pm.Normal("effects", 0, pm.HalfNormal("scale"), shape=10)
        pm.Normal("y", effects[GROUP], noise(), observed=Y)
    return model


def test_a_scale_that_may_be_zero_is_warped_and_keeps_both_tails():
    model = one_factor(lambda: 1)
    assert len(whitened_at_mode(model).metric.warp.coordinate) == 1
    grid, means = np.linspace(-14, 2, 3201), np.bincount(GROUP, Y) / 6
    height = norm.logpdf(means[:, None], 0, np.sqrt(np.exp(2 * grid) + 1 / 6)).sum(axis=0)
    summary = exact_summary(grid, height + halfnorm.logpdf(np.exp(grid)) + grid)
    draws = np.log(through_sample(model, 10_000).posterior["scale"])
    assert_distribution(draws, *summary, least_ess=0.5)


@pytest.mark.parametrize("bend", [-0.9, 0.5])
def test_a_warp_has_its_inverse_and_its_jacobian(bend):
    plain = whitened_at_mode(one_factor(lambda: 1))
    warp = Warp(plain.density.structure.head, np.array([[-1, 1, bend, 0.3, 0.7]]).T.copy())
    whitening = Whitened(plain.density, plain.metric._replace(warp=warp)).whitening
    for u in 2 * np.random.default_rng(0).standard_normal((5, 11)):
        coordinates, log_jacobian = whitening.colour(u)
        back, same = whitening.whiten(coordinates)
        np.testing.assert_allclose([*back, same], [*u, log_jacobian], atol=1e-8)
        rises = [whitening.colour(u + h)[0] - whitening.colour(u - h)[0] for h in 1e-6 * np.eye(11)]
        assert np.linalg.slogdet(np.divide(rises, 2e-6))[1] == pytest.approx(log_jacobian, abs=1e-5)


def test_under_normal_rows_the_effects_are_standard_at_any_noise():
    whitened = whitened_at_mode(one_factor(lambda: pm.HalfNormal("noise")))
    for u in 3 * np.random.default_rng(0).standard_normal((5, 12)):
        np.testing.assert_allclose(whitened.at(u).gradient[2:], -u[2:], atol=1e-6)


def test_paths_that_are_often_retried():
    """The log of a Gamma has a side so steep that these coarse paths often fail."""
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 0.3, 1), observed=[0])
    whitened, chains = whitened_at_mode(model), []
    for rng in np.random.default_rng(0).spawn(2):
        walk = HeldWalk(whitened, np.zeros(1), rng)
        walk.use(whitened.metric, Scheme(turns=2.0))
        chains.append(walk.advance(100_000))
    assert (chains[0].statistic("substeps") > 3).mean() > 0.1
    draws, tails = [x.coordinates[:, 0] for x in chains], gamma(0.3, scale=0.5).ppf([0.025, 0.975])
    mean, sd = digamma(0.3) - np.log(2), polygamma(1, 0.3) ** 0.5
    assert_distribution(draws, mean, sd, np.log(tails), least_ess=0.02)
