"""The contract that every family keeps."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from pymc_biwls import BIWLSMetropolis
from pymc_biwls.density.density import Density
from tests.checks import (
    assert_distribution,
    assert_read_exactly,
    families,
    quadrature,
    through_pm_sample,
    through_sample,
)
from tests.likelihoods import LIKELIHOODS, simulate, small_model

BUILT_IN = [name for name, (_, link, _) in LIKELIHOODS.items() if link != "its own"]


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_read_exactly(name):
    posterior = assert_read_exactly(small_model(name, rows=40), spread=0.4)
    assert families(posterior) == [LIKELIHOODS[name][:2]]


@pytest.mark.parametrize("name", BUILT_IN)
def test_finite_far_in_the_tails(name):
    posterior = BIWLSMetropolis(model=small_model(name)).posterior
    density = Density(posterior.layout, {})
    for slope in (-150.0, -30.0, 30.0, 150.0):
        for log_a in (-12.0, 0.0, 25.0):
            assert np.isfinite(density.height(point := np.array([slope, log_a])))
            assert np.isfinite(density.working_model([point]).gram).all()


@pytest.mark.parametrize(
    ("proposal", "fit"),
    [
        ("auto", through_sample),
        ("auto", through_pm_sample),
        ("gamerman", through_sample),
        pytest.param("gamerman", through_pm_sample, marks=pytest.mark.long),
    ],
)
@pytest.mark.parametrize("name", LIKELIHOODS)
def test_posterior_matches_quadrature(name, proposal, fit):
    posterior = fit(
        small_model(name), 3000, proposal=proposal, var_names=["slope", "log_a"]
    ).posterior
    for variable, summary in quadrature(small_model, name).items():
        assert_distribution(
            posterior[variable], *summary, least_ess=0.2 if proposal == "auto" else 0.01
        )


def test_dispersion_with_a_predictor_of_its_own():
    x = np.linspace(-1, 1, 50)
    with pm.Model() as model:
        b = pm.Normal("b", shape=4)
        y = simulate("normal", x, 1, seed=0)
        pm.Normal("y", b[0] + b[1] * x, pt.exp(b[2] + b[3] * x), observed=y)
    assert families(assert_read_exactly(model)) == [("Normal", "identity")]


@pytest.mark.parametrize(
    "likelihood",
    [
        lambda eta, y: pm.ZeroInflatedBinomial(
            "y", pm.Beta("psi", 2, 2), 9, pt.sigmoid(eta), observed=y
        ),
        lambda eta, y: pm.HurdlePoisson("y", pm.Beta("psi", 2, 2), pt.exp(eta), observed=y),
        lambda eta, y: pm.Poisson("y", pt.softplus(eta), observed=y),
    ],
)
def test_generic_family_for_counts(likelihood):
    with pm.Model() as model:
        likelihood(pm.Normal("b") * np.linspace(-1, 1, 20), np.arange(20) % 4)
    assert families(assert_read_exactly(model))[0][1] == "its own"


def test_chains_that_search_from_wild_starts_all_arrive():
    x = np.random.default_rng(0).standard_normal((500, 8)) * 3
    with pm.Model() as model:
        scale = pt.exp(pm.Normal("a", 0, 10) + x @ pm.Normal("b", shape=8))
        y = 600 * np.random.default_rng(1).weibull(1.6, 500)
        pm.Weibull("y", alpha=pm.HalfNormal("shape", 5), beta=scale, observed=y)
    shapes = through_sample(model, 50, chains=16).posterior["shape"].mean("draw")
    np.testing.assert_allclose(shapes, 1.6, atol=0.2)


@pytest.mark.parametrize("distribution", [pm.Normal, pm.LogNormal])
def test_least_squares_rows_are_compressed_exactly(distribution):
    rng = np.random.default_rng(0)
    x, group = rng.standard_normal((9000, 3)), rng.integers(8, size=9000)
    with pm.Model() as model:
        effects = pm.Normal("effects", 0, pm.HalfNormal("tau"), shape=8)
        mean = x @ pm.Normal("b", shape=3) + effects[group] + x[:, 0] ** 2
        distribution("y", mean, pm.HalfNormal("sigma"), observed=rng.gamma(2, size=9000))
    assert assert_read_exactly(model, spread=0.1).layout.parts[0].design.rows == 13


def test_negative_binomial_becomes_poisson():
    with pm.Model():
        mean, alpha = pt.exp(pm.Normal("b")), pt.exp(pm.Normal("log_alpha", 0, 0.5))
        pm.NegativeBinomial("y", mu=mean * np.arange(1, 5), alpha=alpha, observed=[0, 3, 9, 40])
        posterior = BIWLSMetropolis().posterior
    density = Density(posterior.layout, {})
    heights = [density.height(np.array([0.5, x])) + 2 * x**2 for x in (16.0, 20.0, 30.0, 60.0)]
    np.testing.assert_allclose(heights, heights[-1], atol=1e-4)


def test_normal_with_known_sigma_accepts_every_proposal(fit):
    x = np.linspace(0, 9, 30)
    with pm.Model() as model:
        b = pm.Normal("b", 1, 3, shape=2)
        pm.Normal("y", b[0] + b[1] * x, 2.0, observed=simulate("normal", x, 0.25, seed=0))
    for proposal in ("auto", "gamerman"):
        stats = fit(model, proposal=proposal).sample_stats
        assert stats["accept"].min() > 1 - 1e-9
        assert stats["accepted"].min() == 1
