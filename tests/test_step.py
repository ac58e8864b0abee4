"""The step behaves like PyMC's own."""

import logging
import pickle
import subprocess
import sys

import arviz_stats
import numpy as np
import pymc as pm
import pytest
from scipy.special import log_expit, logsumexp
from scipy.stats import norm

from pymc_biwls import BIWLSMetropolis, UnsupportedModelError, explain
from pymc_biwls.benchmark.regressions import REGRESSIONS
from pymc_biwls.mcmc.batch import mobility
from pymc_biwls.native import routine
from tests.checks import (
    QUIET,
    Z_LIMIT,
    assert_distribution,
    assert_same_posterior,
    exact_summary,
    logistic_data,
    logistic_model,
    through_pm_sample,
    through_sample,
)

X, Y = logistic_data()


def test_stats_prediction_and_loo():
    with logistic_model(X, Y):
        idata = pm.sample(400, step=BIWLSMetropolis(), chains=2, random_seed=1)
        pm.sample_posterior_predictive(idata, extend_inferencedata=True, progressbar=False)
        pm.compute_log_likelihood(idata, progressbar=False)
    assert set(idata.sample_stats) == {
        "accept",
        "accepted",
        "substeps",
        "numerical_failures",
        "diverging",
        "energy",
    }
    assert idata.posterior_predictive["y"].mean() == pytest.approx(Y.mean(), abs=0.02)
    assert 2 < arviz_stats.loo(idata).p < 4


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_one_seed_gives_the_same_draws_everywhere(method):
    with logistic_model(X, Y):
        step = BIWLSMetropolis()
        options = {"step": step, "tune": 30, "chains": 2, "random_seed": 7, **QUIET}
        first, again = (pm.sample(100, cores=1, **options).posterior["beta"] for _ in range(2))
        in_workers = pm.sample(100, cores=2, mp_ctx=method, **options).posterior["beta"]
    for draws in (again, in_workers):
        np.testing.assert_array_equal(draws, first)
    assert not np.isin(first[0], first[1]).any()


def test_pm_sample_gets_independent_draws_where_they_are_cheap():
    with logistic_model(*logistic_data(rows=40)):
        idata = pm.sample(4000, step=BIWLSMetropolis(), chains=1, random_seed=1, **QUIET)
    draws = idata.posterior["beta"].values[0]
    assert not (draws[1:] == draws[:-1]).any()
    for x in (draws, abs(draws - draws.mean(axis=0))):
        assert abs(1 - mobility(x)).max() < Z_LIMIT / len(x) ** 0.5


@pytest.mark.parametrize("cores", [1, 2])
@pytest.mark.parametrize("other", ["Metropolis", pytest.param("NUTS", marks=pytest.mark.long)])
def test_beside_another_step(other, cores):
    """The other step moves the mean of the prior, and a term of the predictor."""
    with pm.Model():
        a = pm.Normal("a", 0, 1)
        b = pm.Normal("b", a, 1)
        pm.Binomial("y", 10, logit_p=b + 0.5 * a, observed=9)
        steps = [BIWLSMetropolis([b]), getattr(pm, other)([a])]
        idata = pm.sample(3000, step=steps, tune=300, chains=2, cores=cores, random_seed=1)
    grid = np.linspace(-6, 8, 401)
    eta = grid + 0.5 * grid[:, None]
    height = norm.logpdf(grid[:, None]) + norm.logpdf(grid - grid[:, None])
    height += 9 * log_expit(eta) + log_expit(-eta)
    for name, axis in [("a", 1), ("b", 0)]:
        summary = exact_summary(grid, logsumexp(height, axis=axis))
        assert_distribution(idata.posterior[name], *summary, least_ess=0.03)
    assert {"substeps", "scaling" if other == "Metropolis" else "tree_depth"} <= set(
        idata.sample_stats
    )


def test_discrete_variables_are_left_to_pymc(caplog):
    with pm.Model() as model:
        included = pm.Bernoulli("included", 0.5, shape=3)
        pm.Bernoulli("y", logit_p=X @ (included * pm.Normal("beta", shape=3)), observed=Y)
    with caplog.at_level(logging.INFO, "pymc"):
        idata = through_sample(model, 2000, tune=200, cores=1)
    assert "leaves included to PyMC (it is discrete)" in caplog.text
    assert "through pm.sample" in caplog.text
    excluded = idata.posterior["beta"].values[idata.posterior["included"].values == 0]
    assert excluded.std() == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize("rows", [120, 300])
def test_set_data_gives_the_new_posterior_and_compiles_nothing(rows):
    new_X, new_y = logistic_data(rows, seed=5)
    with pm.Model():
        eta = pm.Data("X", X) @ pm.Cauchy("beta", 0, 2.5, shape=3)
        pm.Bernoulli("y", logit_p=eta, observed=pm.Data("outcomes", Y), shape=eta.shape)
        step, options = BIWLSMetropolis(), {"chains": 2, "random_seed": 1, **QUIET}
        pm.sample(20, step=step, **options)
        loaded = len(routine._loaded)
        pm.set_data({"X": new_X, "outcomes": new_y})
        reused, fresh = (pm.sample(50, step=x, **options) for x in (step, BIWLSMetropolis()))
    assert len(routine._loaded) == loaded
    np.testing.assert_array_equal(reused.posterior["beta"], fresh.posterior["beta"])


def test_a_new_process_compiles_nothing_for_new_data():
    through_sample(logistic_model(X, Y), 10)
    script = """
import pymc as pm
before = list(pm.step_methods.STEP_METHODS)
import pymc_biwls
from pymc_biwls.native import routine
assert not routine._loaded and pm.step_methods.STEP_METHODS == before
from tests.checks import logistic_data, logistic_model
pymc_biwls.sample(10, model=logistic_model(*logistic_data(700, 9, seed=3), sigma=2))
assert routine._loaded and not routine.compiled, routine.compiled
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_adaptation_ends_with_tuning():
    step = BIWLSMetropolis(model=logistic_model(*logistic_data(rows=12)))
    step.setup_chain(np.random.default_rng(0), tune=20, draws=500)
    point, held = {"beta": np.zeros(3)}, set()
    for call in range(520):
        point, _ = step.step(point)
        if call >= 20:
            held.add(pickle.dumps((step._chain.walk.scheme, step._chain.walk.whitened.metric)))
    assert len(held) == 1, "the chain still adapts"


def test_a_direct_call_moves_from_the_given_point_and_leaves_it_alone():
    step = BIWLSMetropolis(model=logistic_model(X, Y), proposal="gamerman", rng=0)
    far = {"beta": np.full(3, 40.0)}
    point, (stats,) = step.step(far)
    assert not stats["accepted"]
    np.testing.assert_array_equal([point["beta"], far["beta"]], 40.0)


@pytest.mark.parametrize("proposal", ["auto", "gamerman"])
def test_sampling_state_resumes_a_chain(proposal):
    model = logistic_model(X, Y)
    first, second = (BIWLSMetropolis(model=model, proposal=proposal, rng=seed) for seed in (0, 1))
    point, _ = first.step({"beta": np.zeros(3)})
    second.sampling_state = first.sampling_state
    np.testing.assert_allclose(*(step.step(point)[0]["beta"] for step in (first, second)))


def test_a_chain_that_hardly_moves_is_reported(fit, caplog):
    fit(REGRESSIONS["caravan"].build(), 40, proposal="gamerman", chains=1)
    assert "hardly moved" in caplog.text


def test_missing_outcomes_are_imputed():
    with pytest.warns(pm.exceptions.ImputationWarning):
        model = logistic_model(X, np.where(np.arange(120) < 6, np.nan, Y))
    idata = through_pm_sample(model, 1500, tune=100)
    assert idata.posterior["y_unobserved"].std() > 0
    complete = through_sample(logistic_model(X[6:], Y[6:]), 3000)
    assert_same_posterior(idata.posterior["beta"], complete.posterior["beta"])


def test_target_accept_belongs_to_the_step():
    model = logistic_model(*logistic_data(rows=12))
    with pytest.raises(ValueError, match="Invalid key found in step_kwargs: {'nuts'}"):
        through_pm_sample(model, target_accept=0.9)
    careful, hasty = (through_sample(model, target_accept=x).sample_stats for x in (0.99, 0.6))
    assert careful["substeps"].mean() > 1.5 * hasty["substeps"].mean()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"proposal": "nuts"}, "proposal"),
        ({"target_accept": 1}, "between"),
        ({"compile_kwargs": {"mode": "JAX"}}, "drop compile_kwargs"),
        ({"blocked": False}, "one block"),
    ],
)
def test_bad_options(options, message):
    with logistic_model(X, Y), pytest.raises(ValueError, match=message):
        BIWLSMetropolis(**options)


def test_variables_that_cannot_be_taken():
    with logistic_model(X, Y) as model:
        count, apart = pm.Poisson("count", 2), pm.Normal("apart")
        with pytest.raises(UnsupportedModelError, match="'count' is discrete"):
            BIWLSMetropolis([model["beta"], count])
        with pytest.raises(UnsupportedModelError, match="'apart' enters no likelihood"):
            BIWLSMetropolis([model["beta"], apart])
        assert [value.name for value in BIWLSMetropolis().vars] == ["beta"]
    report = explain(model)
    assert report.variables["taken"].tolist() == [True, False, False]
    for text in (str(report), report._repr_html_()):
        assert all(word in text for word in ["Bernoulli", "logit", "120", "is discrete"])


def test_explain_gives_the_reason_for_a_refusal():
    with pm.Model():
        pm.Normal("y", pm.math.floor(X @ pm.Normal("beta", shape=3)), observed=Y)
        assert "Floor" in str(explain())
