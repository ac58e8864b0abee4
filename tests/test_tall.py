"""Tall data are split into light and heavy rows, and the draws stay exact."""

import logging
from types import SimpleNamespace

import cloudpickle
import numpy as np
import psutil
import pymc as pm
import pytensor.tensor as pt
import pytest

from pymc_biwls import BIWLSMetropolis, UnsupportedModelError
from pymc_biwls.benchmark.regressions import REGRESSIONS
from pymc_biwls.chain import Chain
from pymc_biwls.density import layout
from pymc_biwls.geometry import bounded_rows
from pymc_biwls.geometry.metric import Metric
from pymc_biwls.matrices import Factor
from pymc_biwls.mcmc import held, kernel, row_sample
from pymc_biwls.posterior import Options, Posterior
from tests.checks import (
    Z_LIMIT,
    WrongExpectation,
    assert_distribution,
    assert_same_posterior,
    logistic_model,
    quadrature,
    quick,
    through_pm_sample,
    through_sample,
)
from tests.joint_distribution import largest_z
from tests.likelihoods import small_model
from tests.tall import force_guide, force_sampled_test
from tests.test_families import BUILT_IN

ROWS = 40_000
# These families' bounds are of any use only within a smaller radius, or on more than eight rows.
LOOSE = {"zero-inflated negative binomial", "student t", "ordered probit"}
MORE_ROWS = {"student t": 64}


def light_and_heavy(model):
    (part,) = Posterior(model, Options()).split.parts
    return part.light.whole.rows - part.design.rows, part.design.rows


def warmed_up(model, **options):
    posterior = Posterior(model, Options(**options))
    chain = Chain(posterior, posterior.initial_point, np.random.default_rng(0))
    chain.disperse()
    list(chain.warm_up(200))
    return chain


def skewed_model(name):
    return small_model(name, MORE_ROWS.get(name, 8))


def with_light_rows(name, monkeypatch):
    force_sampled_test(monkeypatch.setattr, 0.0 if name in LOOSE else 1.0)
    assert light_and_heavy(model := skewed_model(name))[0] >= 3
    return model


def assert_matches_quadrature(name, fit=through_sample, **options):
    posterior = fit(skewed_model(name), 6000, var_names=["slope", "log_a"], **options).posterior
    for variable, summary in quadrature(skewed_model, name, 4 if name in MORE_ROWS else 1).items():
        assert_distribution(posterior[variable], *summary, least_ess=0.02)


@pytest.mark.parametrize("name", quick(BUILT_IN, "logit", "negative binomial", "categorical"))
def test_the_sampled_test_matches_quadrature(name, fit, monkeypatch):
    with_light_rows(name, monkeypatch)
    assert_matches_quadrature(name, fit)


@pytest.mark.parametrize("name", quick(BUILT_IN, "logit"))
def test_the_sampled_test_keeps_the_joint_distribution(name, monkeypatch):
    assert largest_z(with_light_rows(name, monkeypatch), 150) < Z_LIMIT


def test_quadrature_fails_without_the_correction(monkeypatch):
    force_sampled_test(monkeypatch.setattr)
    monkeypatch.setattr(held, "RowTest", lambda *arguments: None)
    with pytest.raises(WrongExpectation):
        assert_matches_quadrature("poisson")


@pytest.mark.long
def test_the_joint_distribution_is_lost_without_the_correction(monkeypatch):
    force_sampled_test(monkeypatch.setattr)
    monkeypatch.setattr(held, "RowTest", lambda *arguments: None)
    assert largest_z(small_model("poisson", rows=4), 400) > Z_LIMIT


def test_within_the_usual_radius_the_sample_alone_makes_the_draws_right(monkeypatch):
    force_sampled_test(monkeypatch.setattr, bounded_rows._SPARE_SDS)
    assert_matches_quadrature("logit")
    monkeypatch.setattr(kernel, "sampled_row", lambda bound, change, uniform: 0 * change)
    key = f"no sample {row_sample._key()}"
    monkeypatch.setattr(row_sample, "_key", lambda: key)
    with pytest.raises(WrongExpectation):
        assert_matches_quadrature("logit")


def test_a_bound_that_fails_is_an_error(fit, monkeypatch):
    force_sampled_test(monkeypatch.setattr)
    expand = bounded_rows._expand

    def too_low(*arguments):
        found, (bounds, rows) = expand(*arguments), arguments[-2:]
        bounds[rows] /= 100
        return found

    monkeypatch.setattr(bounded_rows, "_expand", too_low)
    with pytest.raises(FloatingPointError, match="bound failed in a row of 'y'"):
        fit(small_model("logit"), 5000)


@pytest.mark.parametrize("name", ["poisson", "negative binomial", "weibull"])
def test_a_guided_path_matches_quadrature(name, monkeypatch):
    force_guide(monkeypatch.setattr)
    assert warmed_up(small_model(name), target_accept=0.99).walk.scheme.stride > 1
    assert_matches_quadrature(name, target_accept=0.99, tune=200)


def test_near_separated_data_seldom_read_every_row(caplog):
    with caplog.at_level(logging.INFO, "pymc"):
        scheme = warmed_up(REGRESSIONS["email"].build()).walk.scheme
    assert scheme.stride > 3 and scheme.guide.density.layout.parts[0].design.rows < 1000
    assert "a full pass follows every" in caplog.text
    assert scheme.turns < 1.5  # a widened metric spares the long paths


def test_a_metric_widens_only_where_the_draws_spread_beyond_chance():
    draws = np.random.default_rng(0).standard_normal((400, 60)) + 7
    draws[:, 0] *= 4
    sds = Metric(np.zeros(60), Factor(np.eye(60)), None).widened(draws).sds
    assert sds[0] == pytest.approx(4, rel=0.15) and sds[1:] == pytest.approx(1, abs=0.05)


def test_tall_data_need_no_room_for_a_copy_unless_they_are_read_often(monkeypatch):
    X, eta, rng = tall_data()
    y = rng.logistic(size=ROWS) < eta
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=X.nbytes / 2))
    assert Posterior(logistic_model(X, y), Options()).split
    with pytest.raises(UnsupportedModelError, match="The design of 'y' needs"):
        Posterior(logistic_model(X, y), Options(proposal="gamerman"))


def tall_data(columns=4):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((ROWS, columns))
    X[:, 0] = 1
    return X, X @ np.linspace(-0.5, 0.5, columns), rng


def rare_events(X, eta, rng):
    return logistic_model(X, rng.logistic(size=ROWS) < eta - 4.5)


def heavy_tailed_column(X, eta, rng):
    X[:, 1] = rng.standard_cauchy(ROWS)
    return logistic_model(X, rng.logistic(size=ROWS) < eta + X[:, 1] / 50)


def dummy_without_successes(X, eta, rng):
    is_rare = np.arange(ROWS) < 30
    X[:, 1] = (is_rare - is_rare.mean()) / is_rare.std()
    return logistic_model(X, (rng.logistic(size=ROWS) < eta) & ~is_rare, sigma=0.3)


def gross_outliers(X, eta, rng):
    y = rng.poisson(np.exp(eta))
    X[:5, 1], y[:10] = 25, 3000
    with pm.Model() as model:
        pm.Poisson("y", pt.exp(X @ pm.Normal("beta", 0, 5, shape=4)), observed=y)
    return model


def conflicting_prior(X, eta, rng):
    with pm.Model() as model:
        beta = pm.Laplace("beta", [3, 0, -2, 0], 0.001)
        pm.Bernoulli("y", logit_p=X @ beta, observed=rng.logistic(size=ROWS) < eta)
    return model


def groups_and_an_offset(X, eta, rng):
    group, exposure = rng.choice(12, ROWS, p=rng.dirichlet([0.3] * 12)), rng.uniform(1, 3, ROWS)
    y = rng.poisson(exposure * np.exp(eta + rng.normal(0, 0.3, 12)[group]))
    with pm.Model() as model:
        eta = X @ pm.Normal("beta", 0, 5, shape=4)
        eta += pm.Normal("effects", 0, pm.HalfNormal("scale"), shape=12)[group]
        pm.Poisson("y", exposure * pt.exp(eta), observed=y)
    return model


def a_walk_in_time(X, eta, rng):
    month = rng.integers(12, size=ROWS)
    with pm.Model() as model:
        walk = pm.HalfNormal("scale") * pm.Normal("steps", shape=12).cumsum()
        eta, y = X @ pm.Normal("beta", 0, 5, shape=4), rng.logistic(size=ROWS) < eta + month / 20
        pm.Bernoulli("y", logit_p=eta + walk[month], observed=y)
    return model


def no_reference_class(X, eta, rng):
    y = np.argmax(np.outer(eta, [0, 1, -1]) + rng.gumbel(size=(ROWS, 3)), axis=1)
    with pm.Model() as model:
        logits = X @ pm.Normal("beta", 0, 5, shape=(4, 3))
        pm.Categorical("y", pm.math.softmax(logits, axis=1), observed=y)
    return model


@pytest.mark.parametrize(
    "build",
    [
        *(rare_events, heavy_tailed_column, dummy_without_successes, gross_outliers),
        *(conflicting_prior, groups_and_an_offset, a_walk_in_time, no_reference_class),
    ],
)
def test_awkward_data_give_the_posterior_of_all_rows(build, monkeypatch):
    model = build(*tall_data())
    assert light_and_heavy(model)[1] < ROWS / 5
    sampled = through_sample(model, 3000).posterior
    monkeypatch.setattr(layout, "_TALL_WORK", np.inf)
    whole = through_sample(model, 1000).posterior
    for name in whole:
        assert_same_posterior(sampled[name].values, whole[name].values)


def test_a_coefficient_that_heavy_rows_hold_stays_within_the_radius():
    chain = warmed_up(dummy_without_successes(*tall_data()))
    light = chain.walk.whitened.density.layout.parts[0].light
    multipliers = map(chain.walk.whitened.density.multipliers_at, chain.draw(2000).coordinates)
    moves = np.array(list(multipliers)) - light.quadratic.centre
    assert np.linalg.norm(moves @ light.bounds.root.T, axis=1).max() < 1


def plain_model(X=None):
    own, eta, rng = tall_data(20)
    y = rng.logistic(size=ROWS) < eta
    with pm.Model() as model:
        X = pt.as_tensor(own) if X is None else X(own)
        pm.Bernoulli("y", logit_p=X @ pm.Normal("beta", shape=20), observed=y)
    return model


def test_the_interfaces_agree_and_the_log_names_the_test(caplog, monkeypatch):
    monkeypatch.setattr("pymc_biwls.step.IDLE_WORK", 0)
    with caplog.at_level(logging.INFO, "pymc"):
        BIWLSMetropolis(model=(model := plain_model()))
    assert "40,000 distinct rows of y" in caplog.text and "reads a random few" in caplog.text
    first, second = through_sample(model, 300, cores=2), through_pm_sample(model, 300)
    np.testing.assert_array_equal(first.posterior["beta"], second.posterior["beta"])


def test_a_saved_state_resumes_to_the_same_draws():
    step = BIWLSMetropolis(model=(model := plain_model()), rng=0)
    point = step.step(model.initial_point())[0]
    state, expected = step.sampling_state, step.step(point)[0]
    assert len(state.snapshot) < 100_000
    for other in (cloudpickle.loads(cloudpickle.dumps(step)), step):
        other.sampling_state = state
        np.testing.assert_array_equal(other.step(point)[0]["beta"], expected["beta"])


@pytest.mark.parametrize("form", ["fortran", "float32", "int16", "strided", "mapped"])
def test_any_array_is_read_where_it_lies(form, tmp_path):
    def mapped(X):
        np.save(tmp_path / "X.npy", X)
        return np.load(tmp_path / "X.npy", mmap_mode="r")

    convert = {
        "fortran": np.asfortranarray,
        "float32": np.float32,
        "int16": np.int16,
        "strided": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
        "mapped": mapped,
    }[form]
    models = plain_model(np.round), plain_model(lambda X: convert(np.round(X)))
    np.testing.assert_array_equal(*(through_sample(x, 50).posterior["beta"] for x in models))


def test_the_design_is_not_copied():
    X, eta, rng = tall_data(20)
    with pm.Model() as model:
        eta, y = pm.Data("X", X) @ pm.Normal("beta", shape=20), rng.logistic(size=ROWS) < eta
        pm.Bernoulli("y", logit_p=eta, observed=y)
    (part,) = Posterior(model, Options()).layout.parts
    held = model["X"].get_value(borrow=True)
    assert part.design.dense.table[:, 0].tolist() == [x.ctypes.data for x in held.T]


def test_rows_are_all_read_beside_another_step():
    X, eta, rng = tall_data()
    with pm.Model() as model:
        eta, y = X @ pm.Normal("beta", shape=4), rng.logistic(size=ROWS) < eta
        pm.Bernoulli("y", logit_p=eta * pm.Bernoulli("is_on", 0.5), observed=y)
    posterior = Posterior(model, Options())
    assert not posterior.split and not posterior.layout.parts[0].design.is_borrowed
