"""The check before sampling catches a misread model, and never passes for want of evidence."""

import numpy as np
import pymc as pm
import pytest

from pymc_biwls import BIWLSMetropolis, InvalidDataError, UnsupportedModelError, check
from pymc_biwls.compat import ops
from pymc_biwls.recognize import likelihoods
from tests.checks import drop_other_terms

MISREAD = "does not have the model's log density"


@pytest.mark.parametrize(
    "prior",
    [
        lambda: pm.Normal("b", 0, -1),
        lambda: pm.Normal("b", 0, 0),
        lambda: pm.Normal("b", np.nan, 1, initval=0),
        lambda: pm.StudentT("b", nu=-3),
    ],
)
def test_an_invalid_prior_is_named(prior, fit):
    with pm.Model() as model:
        pm.Normal("y", prior(), observed=[1.0, 2.0])
    with pytest.raises(InvalidDataError, match="'b'"):
        fit(model)


def test_a_dropped_prior_is_seen_beside_large_outcomes(monkeypatch):
    drop_other_terms(monkeypatch)
    with pm.Model():
        y = np.random.default_rng(0).normal(1e5, 100, 500)
        pm.Normal("y", pm.Normal("a", 0, 1e6) + pm.Cauchy("b", 0, 1) * np.sin(y), 100, observed=y)
        with pytest.raises(UnsupportedModelError, match=MISREAD):
            BIWLSMetropolis()


def test_a_fault_in_the_tidying_is_seen(monkeypatch):
    monkeypatch.setattr(ops, "NO_OPS", ops.NO_OPS | {ops.Tanh})
    with pm.Model():
        pm.Normal("y", pm.math.tanh(pm.Normal("b")), observed=[1.0, 0.5])
        with pytest.raises(UnsupportedModelError, match=MISREAD):
            BIWLSMetropolis()


def test_a_reading_that_holds_only_at_the_start_of_another_step_is_seen(monkeypatch):
    with pm.Model() as model:
        shift = pm.DiscreteUniform("shift", -3, 3)
        pm.Normal("y", pm.Normal("b") + shift, observed=[1.0, 0.5])
    read = likelihoods.affine_form

    def without_the_shift(*arguments):
        form = read(*arguments)
        return type(form)(form.shape, form.terms[:1], form.offset)

    monkeypatch.setattr(likelihoods, "affine_form", without_the_shift)
    with pytest.raises(UnsupportedModelError, match=MISREAD):
        BIWLSMetropolis(model=model)


def test_a_check_that_cannot_run_has_not_passed(monkeypatch):
    monkeypatch.setattr(check.Reference, "plain", lambda *arguments: np.nan)
    monkeypatch.setattr(check.Reference, "careful", lambda *arguments: (np.nan, np.nan))
    with pm.Model():
        pm.Normal("y", pm.Normal("b"), observed=[1.0, 0.5])
        with pytest.raises(UnsupportedModelError, match="could not be checked"):
            BIWLSMetropolis()
