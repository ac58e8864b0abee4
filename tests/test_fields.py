"""Time series, maps and processes are read as fields, and sampled rightly."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy.special import logsumexp

from pymc_biwls import BIWLSMetropolis, ImproperPosteriorError, UnsupportedModelError, explain
from pymc_biwls.benchmark import fields as cases
from pymc_biwls.chain import Chain
from pymc_biwls.density import field_layout
from pymc_biwls.density.density import Density
from pymc_biwls.geometry.whitening import Whitened
from pymc_biwls.recognize.reader import recognize
from tests.checks import (
    MOSTLY_SAMPLE,
    assert_distribution,
    assert_expectation,
    assert_read_exactly,
    exact_summary,
    quick,
    through_sample,
)
from tests.densities import interpreted, spreads_compared
from tests.fields import FIELDS, LATTICE, ROWS, START, TIMES, field_model, on_a_grid, scale

COMPILED = ["AR(2) with a constant", "islands", "two covariances"]


@pytest.mark.parametrize("name", FIELDS)
def test_is_a_field_with_the_models_density(name):
    model = field_model(name)
    structure = recognize(model).regression.structure
    assert structure.fields and len(structure.head) < 8
    assert len(spreads_compared(*interpreted(model))) > 3


@pytest.mark.parametrize("name", ["AR(1)", "scan", "local linear trend", "process"])
def test_under_a_generic_family(name):
    with pm.Model() as model:
        pm.Weibull("y", 2, pt.exp(FIELDS[name]()), observed=1 + TIMES)
    assert recognize(model).regression.structure.fields
    assert len(spreads_compared(*interpreted(model))) > 3


def assert_whitening_is_exact(posterior):
    """With a Normal outcome, u is standard at any hyperparameters; and the map has an inverse."""
    whitened = Whitened(Density(posterior.layout, {}), posterior.modes[0].metric)
    head, size = len(posterior.layout.structure.head), posterior.layout.structure.size
    for u in 1.5 * np.random.default_rng(0).standard_normal((3, size)):
        point = whitened.at(u)
        np.testing.assert_allclose(point.gradient[head:], -u[head:], atol=1e-4)
        np.testing.assert_allclose(whitened.through(point.coordinates).u, u, atol=1e-6)


@pytest.mark.parametrize("name", quick(FIELDS, *COMPILED))
def test_the_factor_follows_the_hyperparameters_and_the_noise(name):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a") + FIELDS[name](), scale("noise"), observed=np.sin(3 * TIMES))
    assert_whitening_is_exact(assert_read_exactly(model, spread=0.05))


def nile_marginals():
    """The level integrated out, on a grid of the two log scales."""
    flow, years = cases.load("datasets", "Nile")["value"].to_numpy(), np.arange(100)
    axes = np.linspace(0, 5.5, 221), np.linspace(3.5, 5.5, 81)
    heights = np.empty([len(x) for x in axes])
    for k, step in enumerate(np.exp(axes[0])):
        values, vectors = np.linalg.eigh(500**2 + step**2 * np.minimum.outer(years, years))
        variances = values + np.exp(2 * axes[1])[:, None]
        heights[k] = -0.5 * (np.log(variances) + ((flow - 1000) @ vectors) ** 2 / variances).sum(1)
    for grid, sd in zip(np.meshgrid(*axes, indexing="ij"), (100, 200), strict=True):
        heights += grid - 0.5 * (np.exp(grid) / sd) ** 2
    return [exact_summary(x, logsumexp(heights, axis=1 - k)) for k, x in enumerate(axes)]


@pytest.mark.parametrize("centred", [False, True])
def test_local_level_matches_quadrature(centred, fit):
    posterior = fit(cases.nile(centred), 2000).posterior
    for name, summary in zip(("step", "noise"), nile_marginals(), strict=True):
        assert_distribution(np.log(posterior[name]), *summary, least_ess=0.25)


def test_gaps_and_forecasts_are_drawn_with_the_field(fit):
    y, times = np.array([0.3, np.nan, 1.0, 0.2, np.nan, np.nan, 1.5, 0.9]), np.arange(9)
    with pm.Model() as model, pytest.warns(UserWarning, match="missing values"):
        walk = pm.GaussianRandomWalk("walk", 0, 1.0, init_dist=pm.Normal.dist(), shape=9)
        pm.Normal("y", walk[:8], 0.05, observed=y)
        pm.Normal("next", walk[8], 0.05)
    assert explain(model).variables["taken"].all()
    posterior = fit(model).posterior
    covariance = 1 + np.minimum.outer(times, times) + 0.05**2 * np.eye(9)
    seen = np.flatnonzero(np.isfinite(y))
    gain = np.linalg.solve(covariance[np.ix_(seen, seen)], covariance[seen])
    sds = np.sqrt(np.diag(covariance - covariance[:, seen] @ gain))
    for draws, k in (posterior["y_unobserved"][..., 1], 4), (posterior["next"], 8):
        assert_distribution(draws, y[seen] @ gain[:, k], sds[k], least_ess=0.5)


@pytest.mark.long
def test_a_factor_that_drops_entries_still_gives_exact_draws(monkeypatch):
    monkeypatch.setattr(field_layout, "_FREE_WORK", 60)
    monkeypatch.setattr(field_layout, "_WORK_FOR_AN_EFFECT", 0)
    model = field_model("BYM2")
    dropped = assert_read_exactly(model).modes[0].metric.conditionals
    rough = through_sample(model, 4000).posterior["log_scale"]
    monkeypatch.undo()
    assert len(dropped.column) < 0.7 * len(
        assert_read_exactly(model).modes[0].metric.conditionals.column
    )
    exact = through_sample(model, 20_000).posterior["log_scale"]
    assert_distribution(rough, exact.mean().item(), exact.std().item())


KNOWN = {  # by long NUTS runs: each mean and sd, and the rounding of those figures
    "seat-belts": {"sigma": (0.070, 0.012, 0.001), "law": (-0.196, 0.065, 0.003)},
    "bym2": {"rho": (0.95, 0.06, 0.006)},
    "car": {"alpha": (0.90, 0.065, 0.006), "tau": (0.38, 0.07, 0.006)},
    "pima-gp": {"amplitude": (2.2, 0.8, 0.06), "length": (2.5, 0.9, 0.06)},
}


@pytest.mark.parametrize("name", quick(KNOWN, *KNOWN.keys() - {"pima-gp"}))
@pytest.mark.parametrize("fit", MOSTLY_SAMPLE)
def test_known_answers(name, fit):
    case = cases.FIELD_MODELS[name]
    posterior = fit(case.build() if name in ("bym2", "pima-gp") else case.centred(), 600).posterior
    for variable, (mean, sd, rounding) in KNOWN[name].items():
        assert_expectation(posterior[variable], mean, slack=rounding)
        assert_expectation((posterior[variable] - mean) ** 2, sd**2, slack=2 * sd * rounding)


def test_a_fixed_walk_under_a_generic_family_has_no_head():
    with pm.Model() as model:
        walk = pm.GaussianRandomWalk("x", init_dist=START, shape=ROWS)
        eta = 3 * pt.tanh(walk[np.arange(60) % ROWS] + np.linspace(-1, 1, 60))
        pm.Bernoulli("y", logit_p=eta, observed=np.arange(60) % 2)
    assert not len(assert_read_exactly(model).layout.structure.head)
    assert through_sample(model, 200).sample_stats["accepted"].mean() > 0.7


def test_a_long_walk_stays_sparse():
    with pm.Model():
        walk = scale() * pm.Normal("z", shape=20_000).cumsum()
        pm.Poisson("y", pt.exp(walk), observed=np.random.default_rng(0).poisson(3, 20_000))
        posterior = BIWLSMetropolis().posterior
    assert (
        posterior.layout.mixing.nnz + posterior.layout.parts[0].design.entries.value.size
        < 3 * 20_000
    )
    assert len(posterior.modes[0].metric.conditionals.column) < 3 * 20_000


def test_large_crossed_factors_drop_their_fill_in_and_still_mix():
    posterior = BIWLSMetropolis(model=cases.crossed(30_000)).posterior
    assert len(posterior.modes[0].metric.conditionals.coupling.entry) < 2 * 30_000
    chain = Chain(posterior, posterior.initial_point, np.random.default_rng(0))
    chain.disperse()
    list(chain.warm_up())
    assert chain.walk.scheme.substeps < 8 and not chain.trouble


def test_explain_names_each_field_and_its_hyperparameters():
    roles = explain(field_model("space and time")).variables.set_index("variable")["role"]
    assert roles["phi"] == "field, under logit_share"
    assert roles["x"] == "field, under logit_rho, log_scale"


def test_a_level_that_nothing_fixes_is_improper():
    left, right = np.nonzero(np.triu(LATTICE))
    with pm.Model():
        x = pm.Flat("x", shape=12)
        pm.Potential("edges", -0.5 * pt.sum((x[left] - x[right]) ** 2))
        pm.Poisson("y", pt.exp(pm.Flat("a") + x), observed=np.arange(12))
        with pytest.raises(ImproperPosteriorError, match="field's level"):
            BIWLSMetropolis()


def heavy_tailed_walk():
    x = pm.Normal("x", 0, 5, shape=ROWS)
    pm.Potential("steps", pm.logp(pm.StudentT.dist(3, sigma=scale()), pt.diff(x)).sum())
    return x


def under_two_scales():
    x = pm.AR("x", 0.5, scale(), init_dist=START, shape=ROWS)
    return x + scale("lagged") * x[::-1]


@pytest.mark.parametrize("term", [heavy_tailed_walk, under_two_scales])
def test_other_ties_are_refused(term):
    with pm.Model():
        pm.Poisson("y", pt.exp(term()), observed=np.arange(ROWS))
        with pytest.raises(UnsupportedModelError, match="'x' ties its elements together"):
            BIWLSMetropolis()


@pytest.mark.parametrize("reparameterize", [True, False])
def test_a_process_past_the_limit_is_refused(reparameterize):
    with pm.Model():
        gp = pm.gp.Latent(cov_func=pm.gp.cov.ExpQuad(1, scale()))
        f = gp.prior("f", np.arange(1001.0)[:, None], reparameterize=reparameterize)
        pm.Poisson("y", pt.exp(f), observed=np.ones(1001))
        with pytest.raises(UnsupportedModelError, match="order 1,001, and the limit is 1,000"):
            BIWLSMetropolis()


def test_a_large_grid_is_refused():
    with pm.Model():
        pm.Poisson("y", pt.exp(on_a_grid(60, 60)), observed=np.ones(ROWS))
        with pytest.raises(UnsupportedModelError, match="order 3,600, and the limit is 128"):
            BIWLSMetropolis()
