"""A step that is used again samples the data as they are now."""

import gc
import weakref

import numpy as np
import pymc as pm
import pytensor
import pytest

from pymc_biwls import BIWLSMetropolis
from tests.checks import QUIET, assert_distribution, through_sample

ROWS = 30


def captured_by_a_custom_logp():
    shift = pm.Data("shift", np.zeros(ROWS))

    def logp(value, mean):
        return -0.5 * (value + shift - mean) ** 2

    pm.CustomDist("y", pm.Flat("b"), logp=logp, observed=np.zeros(ROWS))
    return lambda: pm.set_data({"shift": np.full(ROWS, 5.0)})


def changed_in_place():
    y = pm.Data("outcomes", np.zeros(ROWS))
    pm.Normal("y", pm.Flat("b"), observed=y)
    return lambda: y.get_value(borrow=True).fill(5)


def set_with_borrow():
    array = np.zeros(ROWS)
    shift = pytensor.shared(array, borrow=True)
    pm.Normal("y", pm.Flat("b") - shift, observed=np.zeros(ROWS))
    return lambda: shift.set_value(np.add(array, 5, out=array), borrow=True)


def in_a_prior():
    mean = pm.Data("mean", 0.0)
    pm.Normal("y", pm.Normal("b", mean, ROWS**-0.5), 1e6, observed=np.zeros(ROWS))
    return lambda: mean.get_value(borrow=True).fill(5)


@pytest.mark.parametrize("cores", [1, 2])
@pytest.mark.parametrize(
    "build", [captured_by_a_custom_logp, changed_in_place, set_with_borrow, in_a_prior]
)
def test_reused_step(build, cores):
    with pm.Model():
        change = build()
        options = {"step": BIWLSMetropolis(), "cores": cores, "random_seed": 1, **QUIET}
        assert_distribution(pm.sample(300, **options).posterior["b"], 0, ROWS**-0.5)
        change()
        assert_distribution(pm.sample(300, **options).posterior["b"], 5, ROWS**-0.5)


def test_direct_calls():
    with pm.Model():
        change, step = changed_in_place(), BIWLSMetropolis(rng=0)
    point, _ = step.step({"b": np.zeros(())})
    change()
    for _ in range(5):
        point, _ = step.step(point)
    assert point["b"] == pytest.approx(5, abs=1)


def test_a_refit_builds_no_log_density_again(monkeypatch):
    with pm.Model() as model:
        y = pm.Data("outcomes", np.zeros(ROWS))
        b = pm.Flat("b")
        pm.Deterministic("gaps", b - y)
        pm.Normal("y", b, observed=y, shape=y.shape)
        through_sample(model, 10)
        pm.set_data({"outcomes": np.full(2 * ROWS, 5.0)})
    monkeypatch.setattr(pm.Model, "logp", None)
    posterior = through_sample(model).posterior
    assert_distribution(posterior["b"], 5, (2 * ROWS) ** -0.5)
    np.testing.assert_allclose(posterior["gaps"][..., -1], posterior["b"] - 5)


def a_new_term():
    pm.Normal("y", b := pm.Flat("b"), observed=np.zeros(ROWS))
    return lambda: pm.Potential("pull", 5 * ROWS * b)


def a_name_that_a_logp_reads():
    shift = [0.0]

    def logp(value, mean):
        return -0.5 * (value + shift[0] - mean) ** 2

    pm.CustomDist("y", pm.Flat("b"), logp=logp, observed=np.zeros(ROWS))
    return lambda: shift.insert(0, 5.0)


@pytest.mark.parametrize("build", [changed_in_place, a_new_term, a_name_that_a_logp_reads])
def test_a_refit_sees_any_change(build):
    with pm.Model() as model:
        change = build()
        through_sample(model, 10)
        change()
    assert_distribution(through_sample(model).posterior["b"], 5, ROWS**-0.5)


def test_a_fitted_model_is_not_kept_alive():
    with pm.Model() as model:
        changed_in_place()
    through_sample(model, 10)
    reference, model = weakref.ref(model), None
    gc.collect()
    assert reference() is None
