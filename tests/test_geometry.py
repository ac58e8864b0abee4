"""Skewed coordinates, weights that follow the noise, leaps, and paths that are cut again."""

import numpy as np
import pymc as pm
import pytest
from scipy.special import digamma, polygamma
from scipy.stats import gamma, halfnorm, norm, skew

from pymc_biwls import BIWLSMetropolis
from pymc_biwls.density.density import Density
from pymc_biwls.geometry.skew import refitted_warp
from pymc_biwls.geometry.warp import Warp
from pymc_biwls.geometry.whitening import Whitened
from pymc_biwls.mcmc.held import HeldWalk, Scheme
from pymc_biwls.mcmc.leaps import Leaps
from tests.checks import assert_distribution, assert_expectation, exact_summary, through_sample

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


def test_a_warp_is_refitted_only_to_draws_that_it_leaves_skewed():
    structure, rng = (
        whitened_at_mode(one_factor(lambda: 1)).density.structure,
        np.random.default_rng(0),
    )
    (scale,), none = structure.head, Warp()
    assert refitted_warp(structure, none, rng.standard_normal((200, 11)), [scale]) is none
    draws = np.log(rng.gamma(0.2, size=(200, 11)))
    assert abs(skew(refitted_warp(structure, none, draws, [scale]).undone(draws)[:, scale])) < 0.6


@pytest.mark.parametrize("floor", [0, 0.5])
def test_under_normal_rows_the_effects_are_standard_at_any_noise(floor):
    whitened = whitened_at_mode(one_factor(lambda: (floor + pm.HalfNormal("noise") ** 2) ** 0.5))
    for u in 3 * np.random.default_rng(0).standard_normal((5, 12)):
        np.testing.assert_allclose(whitened.at(u).gradient[2:], -u[2:], atol=1e-6)


def test_a_cholesky_factor_from_few_groups_keeps_its_prior():
    with pm.Model() as model:
        factor = pm.LKJCholeskyCov("factor", n=3, eta=2, sd_dist=pm.HalfNormal.dist(shape=3))[0]
        pm.Normal("y", factor @ pm.Normal("z", shape=3), 1e4, observed=Y[:3])
    draws = through_sample(model, 4000).posterior
    tails = halfnorm.ppf([0.025, 0.975])
    assert_distribution(draws["factor_stds"][..., 2], halfnorm.mean(), halfnorm.std(), tails, 0.5)
    assert_distribution(draws["factor_corr"][..., 2, 1], 0, 6**-0.5, least_ess=0.5)


def log_gamma_chains(scheme, draws):
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 0.3, 1), observed=[0])
    whitened, chains = whitened_at_mode(model), []
    for rng in np.random.default_rng(0).spawn(2):
        walk = HeldWalk(whitened, np.zeros(1), rng)
        walk.use(whitened.metric, scheme)
        chains.append(walk.advance(draws))
    logs, tails = [x.coordinates[:, 0] for x in chains], gamma(0.3, scale=0.5).ppf([0.025, 0.975])
    mean, sd = digamma(0.3) - np.log(2), polygamma(1, 0.3) ** 0.5
    assert_expectation(logs, mean)
    assert_distribution(logs, mean, sd, np.log(tails), least_ess=0.02)
    return chains


def test_paths_that_are_often_retried():
    """The log of a Gamma has a side so steep that these coarse paths often fail."""
    assert (log_gamma_chains(Scheme(turns=2.0), 100_000)[0].statistic("substeps") > 3).mean() > 0.1


def test_paths_that_run_far():
    chains = log_gamma_chains(Scheme(fineness=4.0, has_far_paths=True), 30_000)
    assert 0.01 < (chains[0].statistic("substeps") >= 48).mean() < 0.1


def test_leaps_alone_carry_a_chain_whose_paths_go_nowhere():
    leaps = Leaps(np.array([0]), np.array([[0.5], [-1.0], [-6.0]]), np.array([1.0]))
    log_gamma_chains(Scheme(turns=1e-3, leaps=leaps), 30_000)


def test_leaps_go_to_the_slow_places_and_keep_them():
    u = np.random.default_rng(0).standard_normal((200, 4))
    slow = Leaps().refitted(np.where([0, 0, 1, 0], u.cumsum(axis=0), u))
    assert slow.places.tolist() == slow.refitted(u).places.tolist() == [2]
