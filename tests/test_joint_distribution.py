"""The joint-distribution test passes for the sampler, and fails when the sampler is broken."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from pymc_biwls.geometry.whitening import Whitening
from pymc_biwls.native.routine import bind, in_order, loop
from tests.checks import Z_LIMIT, quick
from tests.fields import field_model
from tests.joint_distribution import largest_z
from tests.likelihoods import LIKELIHOODS, small_model

REPLICATIONS, FIELD_REPLICATIONS = 150, 80


def mixed_model():
    group = np.arange(24) % 8
    with pm.Model() as model:
        effects = pm.Normal("effects", 0, pt.exp(pm.Normal("log_scale", 0, 0.7)), shape=8)
        observed = pm.Data("observed", np.zeros(24, dtype=int))
        pm.Binomial("y", 3, logit_p=pm.Normal("a") + effects[group], observed=observed)
    return model


@pytest.mark.parametrize("proposal", ["auto", "gamerman"])
@pytest.mark.parametrize("name", quick(LIKELIHOODS, "logit"))
def test_every_family(name, proposal):
    assert largest_z(small_model(name, rows=4), REPLICATIONS, proposal) < Z_LIMIT


def test_scale_move():
    assert largest_z(mixed_model(), REPLICATIONS) < Z_LIMIT


KINDS_OF_FIELD = [
    *("AR(2) with a constant", "batched AR", "random walk", "cumsum", "scan", "second differences"),
    *("BYM2", "islands", "CAR", "Leroux", "pedigree", "two covariances", "process"),
    "correlated steps",
]


@pytest.mark.long
@pytest.mark.parametrize("name", KINDS_OF_FIELD)
def test_every_kind_of_field(name):
    assert largest_z(field_model(name), FIELD_REPLICATIONS) < Z_LIMIT


@loop
def forget_jacobian(log_f):
    log_f[0] = 0.0


@pytest.mark.parametrize("has_field", [False, pytest.param(True, marks=pytest.mark.long)])
def test_scale_move_fails_without_its_determinant(has_field, monkeypatch):
    build = Whitening.__init__

    def without_determinant(self, metric, leaves):
        build(self, metric, leaves)
        self.forward = in_order([self.forward, bind(forget_jacobian, leaves.tape.log_f)])

    monkeypatch.setattr(Whitening, "__init__", without_determinant)
    model = field_model("random walk") if has_field else mixed_model()
    assert largest_z(model, FIELD_REPLICATIONS if has_field else REPLICATIONS) > Z_LIMIT
