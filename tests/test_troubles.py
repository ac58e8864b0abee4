"""Awkward data and starts give the right posterior, and bad ones a clear error."""

import arviz_stats
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
from scipy.special import log_expit, logsumexp
from scipy.stats import cauchy, norm

from pymc_biwls import (
    BIWLSMetropolis,
    ImproperPosteriorError,
    InvalidDataError,
    UnsupportedModelError,
)
from pymc_biwls.benchmark.mixed import small_groups
from tests.checks import (
    assert_distribution,
    assert_expectation,
    assert_read_exactly,
    assert_same_posterior,
    exact_summary,
    logistic_data,
    logistic_model,
    through_sample,
)

X, Y = logistic_data()


def beta_of(model, fit=through_sample, **options):
    return fit(model, 2000, **options).posterior["beta"].values


def test_raw_columns(fit):
    rng = np.random.default_rng(0)
    age, income = rng.uniform(20, 80, 400), rng.normal(100_000, 50, 400)
    raw = np.column_stack([np.ones(400), age, age**2, income])
    y = rng.logistic(size=400) < (age - 50) / 20
    to_raw = np.linalg.inv(np.linalg.qr(raw)[1]) * 20
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=raw @ pm.Flat("beta", shape=4), observed=y)
    draws = beta_of(model, fit)
    assert_same_posterior(draws, beta_of(logistic_model(raw @ to_raw, y, 1e3)) @ to_raw.T)
    assert arviz_stats.ess(draws, chain_axis=0, draw_axis=1).min() > 0.6 * 4000


@pytest.mark.parametrize("proposal", ["auto", "gamerman"])
def test_absurd_start_without_tuning(fit, proposal):
    model = logistic_model(X, Y)
    draws = beta_of(model, fit, initvals={"beta": np.full(3, 800.0)}, tune=0, proposal=proposal)
    assert_same_posterior(draws, beta_of(model, random_seed=2))


def test_identical_columns_with_cauchy_priors(fit):
    x, y = X[:30, 1], Y[:30]
    with pm.Model() as model:
        beta = pm.Cauchy("beta", 0, 2.5, shape=2, initval=np.full(2, 10.0))
        pm.Bernoulli("y", logit_p=np.column_stack([x, x]) @ beta, observed=y)
    draws = fit(model, 8000).posterior["beta"].values
    total, first = np.linspace(-5, 5, 401), np.linspace(-300, 300, 6001)[:, None]
    likelihood = log_expit(np.outer(total, (2 * y - 1) * x)).sum(axis=1)
    assert_distribution(
        draws.sum(-1), *exact_summary(total, likelihood + cauchy.logpdf(total, 0, 5))
    )
    height = likelihood + cauchy.logpdf(first, 0, 2.5) + cauchy.logpdf(total - first, 0, 2.5)
    far = np.exp(logsumexp(height[abs(first[:, 0]) > 5.05]) - logsumexp(height))
    assert_expectation(abs(draws[..., 0]) > 5.05, far)


@pytest.mark.parametrize(
    ("design", "y", "message"),
    [
        (X, X[:, 1] > 0, r"beta\[1\].* separated"),
        (
            np.column_stack([X, np.arange(120) < 4]),
            Y | (np.arange(120) < 4),
            r": beta\[3\] .* separated",
        ),
        (X[:, [0, 1, 1]], Y, r": beta\[1\], beta\[2\] .* collinear"),
        (X * [1, 1, 0], Y, r": beta\[2\] "),
    ],
)
def test_improper_posterior(design, y, message):
    with pm.Model():
        pm.Bernoulli("y", logit_p=design @ pm.Flat("beta", shape=design.shape[1]), observed=y)
        with pytest.raises(ImproperPosteriorError, match=message):
            BIWLSMetropolis()


def test_perfect_fit_is_improper():
    with pm.Model():
        pm.Normal("y", X @ pm.Normal("beta", shape=3), pm.HalfNormal("sigma"), observed=X.sum(1))
        with pytest.raises(ImproperPosteriorError, match="fit the outcomes exactly"):
            BIWLSMetropolis()


def test_hard_constraint_with_the_mode_beyond_it(fit):
    with pm.Model() as model:
        b = pm.Normal("b", 0, 2, initval=1.0)
        pm.Potential("constraint", pm.math.switch(b > 0, 0, -np.inf))
        pm.Binomial("y", 10, logit_p=b, observed=3)
    assert_distribution(fit(model, 5000).posterior["b"], 0.2965, 0.2582, (0.009, 0.957))


def test_one_row_many_coefficients_and_a_zero_column(fit):
    row = np.array([[2.0, -1.0, 2.0, 0.0]])
    draws = beta_of(logistic_model(row, [1], sigma=1), fit)
    eta = np.linspace(-15, 15, 1001)
    assert_distribution(
        draws @ row[0], *exact_summary(eta, log_expit(eta) + norm.logpdf(eta, 0, 3))
    )
    assert_distribution(draws[..., 3], 0, 1, (-1.96, 1.96))


def test_more_coefficients_than_rows_with_unknown_sigma():
    design = np.random.default_rng(0).standard_normal((10, 25))
    y = design[:, 0] + np.linspace(-1, 1, 10)
    with pm.Model() as model:
        mean = design @ pm.Normal("beta", 0, 0.3, shape=25)
        pm.Normal("y", mean, pm.LogNormal("sigma", 0, 0.7), observed=y)
    grid = np.linspace(-5, 4, 901)
    spectrum, basis = np.linalg.eigh(0.09 * design @ design.T)
    height = norm.logpdf(y @ basis, 0, np.sqrt(spectrum + np.exp(2 * grid[:, None]))).sum(axis=1)
    draws = np.log(through_sample(model, 5000).posterior["sigma"])
    assert_distribution(draws, *exact_summary(grid, height + norm.logpdf(grid, 0, 0.7)))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_predictor_that_is_not_finite(value):
    broken = X.copy()
    broken[[17, 40], 2] = value
    with pm.Model():
        eta = pm.Data("design", X) @ pm.Normal("beta", shape=3)
        pm.Bernoulli("y", logit_p=eta, observed=Y)
        pm.modelcontext(None)["design"].set_value(broken)
        with pytest.raises(
            InvalidDataError, match=f"'design' of 'y' has the value {value} in row 17"
        ):
            BIWLSMetropolis()


@pytest.mark.parametrize("value", [-1, 2])
def test_impossible_outcome(value):
    with pytest.raises(InvalidDataError, match=f"'y' .* row 9, where it is observed as {value}"):
        BIWLSMetropolis(model=logistic_model(X, np.where(np.arange(120) >= 9, value, Y)))


WHOLE = np.round(2 * X)
HOLDINGS = {
    "pandas": (pd.DataFrame(WHOLE), pd.Series(Y)),
    "int and bool": (WHOLE.astype(int), Y.astype(bool)),
    "int8": (WHOLE.astype(np.int8), Y.astype(np.uint8)),
    "float32": (WHOLE.astype(np.float32), Y.astype(np.float32)),
    "fortran": (np.asfortranarray(WHOLE), list(Y)),
    "strided": (np.repeat(WHOLE, 2, axis=1)[:, ::2], np.repeat(Y, 2)[::2]),
}


@pytest.mark.parametrize("name", HOLDINGS)
def test_data_as_people_hold_them(name):
    expected = beta_of(logistic_model(WHOLE, Y))
    np.testing.assert_allclose(beta_of(logistic_model(*HOLDINGS[name])), expected, atol=1e-8)


def test_integers_in_graphs_are_not_computed_as_integers():
    dose = np.arange(120, dtype=np.uint8) % 5 + 1
    for _ in range(2):  # PyTensor's Python backend changes its ways after a first call
        with pm.Model() as model:
            mean = pm.Normal("b") * (pm.math.log(dose) + pytensor.tensor.reciprocal(dose))
            pm.Normal("y", mean, pm.Gamma("sigma", 2, 2), observed=X[:, 1])
            pm.Deterministic("quarter", model["b"] * pytensor.tensor.reciprocal(4))
        assert_read_exactly(model)
        posterior = through_sample(model, 20).posterior
        np.testing.assert_allclose(posterior["quarter"], posterior["b"] / 4)


def test_cut_points_stay_ordered_around_an_empty_class():
    with pm.Model() as model:
        cuts, y = pm.Normal("cuts", [-2, 0, 2]), np.array([0, 1, 3])[np.arange(120) % 3]
        pm.OrderedLogistic("y", pm.Normal("b") * X[:, 1], cuts, observed=y, compute_p=False)
    cuts = through_sample(model).posterior["cuts"].values
    assert (np.diff(cuts) > 0).all()
    assert arviz_stats.ess(cuts[..., 1]) > 100


def test_a_scale_whose_prior_has_both_signs_stays_positive():
    with pm.Model() as model:
        effects = pm.Normal("effects", 0, pm.Uniform("scale", -1, 2), shape=5)
        pm.Normal("y", effects[np.arange(120) % 5], observed=X[:, 1])
    assert through_sample(model).posterior["scale"].min() > 0


def test_float32_model(fit):
    def build():
        with pm.Model() as model:
            beta = pm.Normal("beta", 0, pm.HalfNormal("tau"), shape=3)
            pm.Bernoulli("y", logit_p=X.astype(pytensor.config.floatX) @ beta, observed=Y)
        return model

    with pytensor.config.change_flags(floatX="float32"):
        draws = beta_of(build(), fit)
    assert draws.dtype == np.float32
    assert_same_posterior(draws, beta_of(build(), random_seed=2))


def test_400_scalar_coefficients():
    design, y = logistic_data(rows=900, columns=400)
    with pm.Model() as model:
        eta = 0
        for j, column in enumerate(design.T):
            eta = eta + pm.Normal(f"b{j}", 0, 0.3) * column
        pm.Bernoulli("y", logit_p=eta, observed=y)
    modes = [
        BIWLSMetropolis(model=x).posterior.modes[0] for x in (model, logistic_model(design, y, 0.3))
    ]
    np.testing.assert_allclose(modes[0].coordinates, modes[1].coordinates, atol=1e-8)


def test_binomial_rows_without_trials():
    trials = np.arange(120) % 4
    with pm.Model() as model:
        pm.Binomial("y", trials, logit_p=X @ pm.Normal("beta", shape=3), observed=Y * trials)
    assert_read_exactly(model)


def test_identical_rows_are_merged_exactly():
    design, y = logistic_data(rows=3000)
    posterior = assert_read_exactly(logistic_model(np.round(design), y))
    distinct = len(np.unique(np.column_stack([np.round(design), y]) + 0.0, axis=0))
    assert posterior.layout.parts[0].design.rows == distinct


def test_standardised_rare_dummies_become_sparse_exactly():
    design, y = logistic_data(rows=4000, columns=16)
    design[:, 4:] = (design[:, 4:] > 2.2) * 3.0 - 0.04
    posterior = assert_read_exactly(logistic_model(design, y), spread=0.2)
    assert posterior.layout.parts[0].design.dense.count == 4


@pytest.mark.long
def test_30000_groups_stay_sparse_and_their_scale_mixes():
    model = small_groups(30_000)
    structure, parts, *_ = BIWLSMetropolis(model=model).posterior.layout
    assert parts[0].design.dense.count == 3
    assert len(structure.head) == 4
    scale = through_sample(model, 150, var_names=["group_sigma"]).posterior["group_sigma"].values
    assert scale.mean() == pytest.approx(1, abs=0.04)
    assert arviz_stats.ess(scale) > 60


def test_too_many_dense_coefficients():
    with pytest.raises(UnsupportedModelError, match="20,000 dense coefficients"):
        BIWLSMetropolis(model=logistic_model(np.ones((5, 20_000)), Y[:5]))


def test_design_larger_than_memory():
    design = np.broadcast_to(1.0, (50_000_000, 5000))
    with pm.Model() as model:
        data = pytensor.shared(design, borrow=True, shape=design.shape)
        pm.Potential("y", -pm.math.softplus(data @ pm.Normal("beta", shape=5000)))
    with pytest.raises(UnsupportedModelError, match="needs 2,000.0 GB"):
        BIWLSMetropolis(model=model)


@pytest.mark.parametrize("shift", [5, 500])
def test_a_straight_potential_leaves_the_width_to_the_data(shift):
    with pm.Model() as model:
        pm.Normal("y", b := pm.Flat("b"), observed=np.zeros(30))
        pm.Potential("tilt", 30 * shift * b)
    assert_distribution(through_sample(model).posterior["b"], shift, 30**-0.5, least_ess=0.4)
