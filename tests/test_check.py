"""The check before sampling catches a misread model, and never passes for want of evidence."""

import numpy as np
import pymc as pm
import pytest

from pymc_biwls import BIWLSMetropolis, InvalidDataError, UnsupportedModelError, verify
from pymc_biwls.recognize import graphs, likelihoods, reader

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
    structure = reader.Structure
    monkeypatch.setattr(
        reader, "Structure", lambda **parts: structure(**parts | {"other_terms": []})
    )
    with pm.Model():
        y = np.random.default_rng(0).normal(1e5, 100, 500)
        pm.Normal("y", pm.Normal("a", 0, 1e6) + pm.Cauchy("b", 0, 1) * np.sin(y), 100, observed=y)
        with pytest.raises(UnsupportedModelError, match=MISREAD):
            BIWLSMetropolis()


def test_a_fault_in_the_tidying_is_seen(monkeypatch):
    monkeypatch.setattr(graphs, "_WRAPPERS", graphs._WRAPPERS | {"Tanh"})
    with pm.Model():
        pm.Normal("y", pm.math.tanh(pm.Normal("b")), observed=[1.0, 0.5])
        with pytest.raises(UnsupportedModelError, match=MISREAD):
            BIWLSMetropolis()


def test_a_reading_that_holds_only_at_the_start_of_another_step_is_seen(monkeypatch):
    with pm.Model() as model:
        shift = pm.DiscreteUniform("shift", -3, 3)
        pm.Normal("y", pm.Normal("b") + shift, observed=[1.0, 0.5])
    read = likelihoods._predictor

    def without_the_shift(*arguments):
        form = read(*arguments)
        return type(form)(form.shape, form.terms[:1], form.offset)

    monkeypatch.setattr(likelihoods, "_predictor", without_the_shift)
    with pytest.raises(UnsupportedModelError, match=MISREAD):
        BIWLSMetropolis(model=model)


def test_a_check_that_cannot_run_has_not_passed(monkeypatch):
    monkeypatch.setattr(verify.Reference, "plain", lambda *arguments: np.nan)
    monkeypatch.setattr(verify.Reference, "careful", lambda *arguments: (np.nan, np.nan))
    with pm.Model():
        pm.Normal("y", pm.Normal("b"), observed=[1.0, 0.5])
        with pytest.raises(UnsupportedModelError, match="could not be checked"):
            BIWLSMetropolis()
