"""A user's graph means what it means to PyTensor, and nothing after sampling loses the draws."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.compile.ops import wrap_py
from pytensor.ifelse import ifelse

from pymc_biwls import BIWLSMetropolis, UnsupportedModelError, compat
from pymc_biwls.native.user_code import UserCode
from tests.checks import assert_distribution, assert_expectation, through_sample


def test_a_sum_of_booleans_counts_them(fit):
    rng = np.random.default_rng(0)
    ties, treated = rng.random((300, 300)) < 0.03, rng.random(300) < 0.4
    count = (ties * treated).sum(axis=1)
    y = 0.5 * count + rng.normal(size=300)
    with pm.Model() as model:
        exposure = (pm.Data("ties", ties) * pm.Data("treated", treated)).sum(axis=1)
        pm.Normal("y", pm.Normal("b", 0, 5) * exposure, 1, observed=y)
    precision = count @ count + 1 / 25
    assert_distribution(fit(model).posterior["b"], count @ y / precision, precision**-0.5)


def change_point(joined):
    rng = np.random.default_rng(0)
    x = rng.normal(size=60)
    y = np.where(np.arange(60) < 24, 2, -2) * x + 0.5 * rng.normal(size=60)
    with pm.Model() as model:
        k, b = pm.DiscreteUniform("k", 20, 40), pm.Normal("b", 0, 5, shape=2)
        pm.Normal("y", joined(k, pt.as_tensor(x), b), 0.5, observed=y)
    return model, x, y


def test_a_shape_that_follows_another_step_is_refused_and_the_advice_works(fit):
    model, x, y = change_point(lambda k, x, b: pt.concatenate([x[:k] * b[0], x[k:] * b[1]]))
    with pytest.raises(UnsupportedModelError, match="value of 'k'.* switch"):
        fit(model)
    model, x, y = change_point(lambda k, x, b: pt.switch(np.arange(60) < k, b[0] * x, b[1] * x))
    is_left = np.arange(60) < np.arange(20, 41)[:, None]
    sides = np.array([is_left, ~is_left])
    precision, pull = 4 * sides @ x**2 + 1 / 25, 4 * sides @ (x * y)
    evidence = 0.5 * (pull**2 / precision - np.log(precision)).sum(axis=0)
    weights = np.exp(evidence - evidence.max())
    draws = fit(model, tune=300, cores=1).posterior["b"]
    for side, expected in enumerate(pull / precision @ weights / weights.sum()):
        assert_expectation(draws[..., side], expected)


def test_a_routine_never_writes_past_its_result():
    x, room = pt.dvector(), np.zeros(6)
    UserCode(x[x > 0], {"x": x}, {}).bind_value([np.ones(5)], room[:2])()
    np.testing.assert_array_equal(room, [np.nan, np.nan, 0, 0, 0, 0])


def five_means(**deterministics):
    with pm.Model() as model:
        b = pm.Normal("b", 0, 100, shape=5)
        pm.Normal("y", b, 1, observed=[-1.0, 0, 1, 2, 50])
        for name, function in deterministics.items():
            pm.Deterministic(name, function(b))
    return model


def test_deterministics_are_what_pymc_computes(fit):
    posterior = fit(
        five_means(
            far=lambda b: pt.log(1 - pt.sigmoid(b[4])),
            middle=pt.median,
            branch=lambda b: ifelse(b[1] > 0, b[0], b[2]),
            masked=lambda b: b[b > 0].mean(),
            counted=lambda b: (b > 0).sum(),
        ),
        50,
    ).posterior
    b = posterior["b"].values
    np.testing.assert_allclose(posterior["far"], -b[..., 4])
    np.testing.assert_allclose(posterior["middle"], np.median(b, axis=-1))
    np.testing.assert_allclose(posterior["branch"], np.where(b[..., 1] > 0, b[..., 0], b[..., 2]))
    np.testing.assert_allclose(posterior["masked"], b.mean(axis=-1, where=b > 0))
    np.testing.assert_array_equal(posterior["counted"], (b > 0).sum(axis=-1))


@pytest.mark.filterwarnings("ignore:Numba will use object mode")
def test_a_deterministic_that_raises_loses_only_itself(caplog):
    @wrap_py([pt.dvector], [pt.dvector])
    def fragile(b):
        raise RuntimeError("out of range")

    posterior = through_sample(five_means(broken=fragile, total=pt.sum), 50).posterior
    assert set(posterior) == {"b", "total"}
    assert "could not compute the Deterministic 'broken'" in caplog.text


def test_a_failed_convergence_check_keeps_the_draws(monkeypatch, caplog):
    monkeypatch.setattr(compat, "run_convergence_checks", lambda *arguments: 1 / 0)
    idata = through_sample(five_means(), 50, compute_convergence_checks=True)
    assert idata.posterior.sizes["draw"] == 50
    assert "could not check their convergence" in caplog.text


def test_a_failure_of_our_own_is_a_refusal_that_names_the_variable(monkeypatch):
    monkeypatch.setattr(UserCode, "__init__", lambda *arguments: [][0])
    with pm.Model():
        pm.Normal("y", pm.Cauchy("b", 0, 1), observed=[1.0, 2.0])
        with pytest.raises(UnsupportedModelError, match="could not prepare the log density of 'b'"):
            BIWLSMetropolis()
