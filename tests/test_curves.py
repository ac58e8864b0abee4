"""Predictors that are not linear, latent predictors, strata and wide designs."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy.special import logsumexp
from scipy.stats import norm

from pymc_biwls import BIWLSMetropolis, UnsupportedModelError, explain
from pymc_biwls.benchmark import curves
from pymc_biwls.families.funnels import funnels
from pymc_biwls.geometry.metric import Metric
from pymc_biwls.matrices import Factor
from pymc_biwls.mcmc import warmup
from tests.checks import (
    assert_distribution,
    assert_expectation,
    assert_read_exactly,
    exact_summary,
    logistic_data,
    through_sample,
)

X, Y = logistic_data()
DOSE, ITEM, PERSON = np.exp(X[:, 1]), np.arange(120) % 6, np.arange(120) // 6
STRATUM = np.repeat(np.arange(40), np.tile([2, 3, 4], 14)[:40] + (np.arange(40) == 0))


def wide_term(rows, columns):
    design = np.random.default_rng(0).standard_normal((rows, columns))
    scales = pm.HalfNormal("global", 0.05) * pm.HalfStudentT("local", 4, 1, shape=columns)
    return design @ (scales * pm.Normal("z", shape=columns))


def slopes():
    return pm.LogNormal("slope", 0, 0.5, shape=6)


def abilities():
    return pm.Normal("ability", 0, pm.HalfNormal("spread"), shape=20)


PREDICTORS = {
    "indexed items": lambda: slopes()[ITEM] * (abilities()[PERSON] - pm.Normal("b", shape=6)[ITEM]),
    "items in a table": lambda: (abilities()[:, None] * slopes() - pm.Normal("b", shape=6)).ravel(),
    "outer product": lambda: pt.outer(abilities(), slopes()).ravel(),
    "saturation": lambda: abilities()[PERSON] * DOSE / (pm.LogNormal("half") + DOSE),
    "power": lambda: abilities()[PERSON] * DOSE ** pm.Normal("power", 0, 0.3),
    "rate by group": lambda: pt.exp(-pt.exp(abilities())[PERSON] * DOSE),
}


@pytest.mark.parametrize("name", PREDICTORS)
def test_effects_in_a_curve_keep_their_scale_move(name):
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=PREDICTORS[name](), observed=Y)
    structure = assert_read_exactly(model).layout.structure
    assert structure.mask(["ability"])[structure.effects.coordinate].sum() == 20
    assert not explain(model).notes


def by_index(eta):
    return pt.log(pt.zeros(40)[STRATUM].inc(pt.exp(eta)))


def by_matrix(eta):
    return pt.log((np.arange(40)[:, None] == STRATUM) @ pt.exp(eta))


@pytest.mark.parametrize("total", [by_index, by_matrix])
def test_conditional_logit_in_uneven_strata(total):
    x, cases = X[:, 1], np.searchsorted(STRATUM, np.arange(40))
    with pm.Model() as model:
        eta = pm.Normal("b", 0, 2) * x
        pm.Potential("y", eta[cases] - total(eta))
    assert not explain(model).notes
    b = np.linspace(-3, 3, 601)
    totals = (logsumexp(np.outer(x[k == STRATUM], b), axis=0) for k in range(40))
    height = x[cases].sum() * b - sum(totals) + norm.logpdf(b, 0, 2)
    assert_distribution(through_sample(model).posterior["b"], *exact_summary(b, height))


def test_strata_in_two_sums_are_rows():
    with pm.Model() as model:
        eta = (X @ pm.Normal("b", shape=3)).reshape((40, 3))
        pm.Potential("y", eta[:, 0].sum() - pt.logsumexp(eta, axis=1).sum())
    assert explain(model).likelihoods["rows"].tolist() == [40]
    assert_read_exactly(model)


def test_a_likelihood_that_ties_its_rows_together(fit):
    covariance = 0.7 ** abs(np.arange(120) - np.arange(120)[:, None])
    with pm.Model() as model:
        pm.MvNormal("y", X @ pm.Flat("b", shape=3), covariance, observed=Y)
    spread = np.linalg.inv((weighted := np.linalg.solve(covariance, X).T) @ X)
    slope = fit(model).posterior["b"][..., 1]
    assert_distribution(slope, (spread @ weighted @ Y)[1], spread[1, 1] ** 0.5)


def test_measurement_error_has_its_marginal_posterior(fit):
    measured, y = X[:30, 1], X[:30, 1] + X[:30, 2]
    with pm.Model() as model:
        truth = pm.Normal("truth", shape=30)
        pm.Normal("measured", truth, 0.7, observed=measured)
        pm.Normal("y", pm.Normal("b", 0, 2) * truth, 0.5, observed=y)
    b, share = np.linspace(-1, 5, 601), 1 / (1 + 0.7**2)
    sds = np.sqrt(0.5**2 + b**2 * (1 - share))
    height = norm.logpdf(y[:, None], share * np.outer(measured, b), sds).sum(axis=0)
    summary = exact_summary(b, height + norm.logpdf(b, 0, 2))
    assert_distribution(fit(model, 2000).posterior["b"], *summary)


def test_imputed_predictors_are_taken():
    assert explain(curves.missing_predictor()).variables["taken"].all()


def test_mirror_modes_get_equal_weight():
    rng = np.random.default_rng(0)
    y = rng.normal(np.outer(rng.standard_normal(30), [1, 2, -1, 1]), 0.5)
    with pm.Model() as model:
        factor = pm.Normal("factor", shape=(30, 1))
        pm.Normal("y", factor * pm.Normal("loading", 0, 2, shape=4), 0.5, observed=y)
    assert_expectation(through_sample(model).posterior["loading"][..., 1] > 0, 0.5)


def test_a_phase_is_taken_and_a_frequency_is_not():
    def build(angle):
        with pm.Model() as model:
            pm.Normal("y", pt.sin(angle(pm.Normal("b", 0, 0.5))), observed=np.sin(DOSE))
        return model

    assert_read_exactly(build(lambda b: DOSE + b))
    with pytest.raises(UnsupportedModelError, match="Sin, so .* peaks"):
        BIWLSMetropolis(model=build(lambda b: DOSE * b))


@pytest.mark.parametrize("shift", [0, 1])
def test_a_broken_stick_is_taken_unless_it_has_a_gap(shift):
    with pm.Model() as model:
        x, knot, b = pm.Data("x", X[:, 1]), pm.Normal("knot"), pm.Normal("b", shape=2)
        pm.Normal("y", pt.switch(x < knot, b[0], b[1]) * (x - knot + shift), observed=X[:, 2])
    assert explain(model).variables["taken"].all() == (shift == 0)


def test_a_wide_design_has_its_exact_posterior():
    design = np.random.default_rng(0).standard_normal((20, 9000))
    with pm.Model() as model:
        pm.Normal("y", design @ pm.Normal("b", 0, 0.1, shape=9000), observed=10 * X[:20, 1])
    gain = np.linalg.solve(design @ design.T + 100 * np.eye(20), design @ design[0])
    fitted = through_sample(model, 500).posterior["b"].values @ design[0]
    assert_distribution(fitted, gain @ (10 * X[:20, 1]), gain[0] ** 0.5)


def test_local_scales_stay_out_of_the_head():
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=pm.Normal("a") + wide_term(40, 250), observed=Y[:40])
    layout = assert_read_exactly(model).layout
    assert layout.is_wide and len(layout.structure.head) == 2


def test_paths_double_where_the_metric_is_far_too_narrow(monkeypatch):
    def narrowed(self, head, gradients):
        return self._replace(root=Factor(np.diag(spread.diagonal() ** 0.5 * [1, 1, 0.05])))

    spread = np.linalg.inv(X.T @ X)
    monkeypatch.setattr(Metric, "corrected", narrowed)
    monkeypatch.setattr(warmup, "_MOST_TURNS", 1)
    with pm.Model() as model:
        pm.Normal("y", X @ pm.Flat("b", shape=3), observed=Y)
    slope = through_sample(model, tune=100).posterior["b"][..., 2]
    assert_distribution(slope, (spread @ X.T @ Y)[2], spread[2, 2] ** 0.5, least_ess=0.3)


def test_funnels_are_the_first_nodes_that_their_predictors_all_pass():
    top, half, log_sigma = predictors = pt.dscalars(3)
    mean = top / (1 + half)
    found = funnels(-0.5 * ((2 - mean) * pt.exp(-log_sigma)) ** 2 - log_sigma, predictors)
    assert found == {mean: {0, 1}, log_sigma: {2}}
