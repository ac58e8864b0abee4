"""However a model is written, it is read exactly and as the family that it is."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.sparse
import pytensor.tensor as pt
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

from pymc_biwls import BIWLSMetropolis, UnsupportedModelError
from tests.checks import assert_read_exactly, families, logistic_data

X, Y = logistic_data(rows=60)
GROUP, OTHER = np.arange(60) % 12, np.arange(60) % 5
EXPOSURE = 1 + np.arange(60) % 3


def b(shape=3, name="b"):
    return pm.Normal(name, 0, 1, shape=shape)


def scalars():
    return [b((), f"b{j}") for j in range(3)]


LINKS = {
    "sigmoid": ("logit", pm.math.sigmoid),
    "invlogit": ("logit", pm.math.invlogit),
    "deterministic": ("logit", lambda eta: pm.Deterministic("p", pm.math.sigmoid(eta))),
    "reciprocal": ("logit", lambda eta: 1 / (1 + pt.exp(-eta))),
    "odds": ("logit", lambda eta: pt.exp(eta) / (1 + pt.exp(eta))),
    "written twice": ("logit", lambda eta: pt.exp(eta + X[:, 1]) / (1 + pt.exp(eta + X[:, 1]))),
    "complement": ("logit", lambda eta: 1 - pm.math.sigmoid(-2 * eta)),
    "tanh": ("logit", lambda eta: (1 + pt.tanh(eta)) / 2),
    "indexed after": ("logit", lambda eta: pm.math.sigmoid(eta)[GROUP]),
    "invprobit": ("probit", pm.math.invprobit),
    "erf": ("probit", lambda eta: 0.5 + 0.5 * pt.erf(eta / np.sqrt(2))),
    "cloglog": ("cloglog", lambda eta: 1 - pt.exp(-pt.exp(eta / 4))),
    "cloglog with exposure": ("cloglog", lambda eta: -pt.expm1(-EXPOSURE * pt.exp(eta / 4))),
}


@pytest.mark.parametrize("name", LINKS)
def test_link(name):
    link, inverse = LINKS[name]
    with pm.Model() as model:
        pm.Bernoulli("y", p=inverse(X @ b()), observed=Y)
    assert families(assert_read_exactly(model, spread=0.3)) == [("Bernoulli", link)]


def sparse_design():
    return pytensor.sparse.as_sparse_variable(sp.csr_matrix(np.eye(12)[GROUP] * X[:, 1:2]))


PREDICTORS = {
    "intercept apart": lambda: b((), "a") + pm.math.dot(X[:, 1:], b(2)),
    "scalars": lambda: sum(beta * x for beta, x in zip(scalars(), X.T, strict=True)),
    "elements": lambda: (lambda v: v[0] + v[1] * X[:, 1] - X[:, 2] * v[2] / 3)(b()),
    "summed product": lambda: (X * b()).sum(axis=1),
    "mean of product": lambda: (b()[:, None] * X.T).mean(axis=0),
    "stacked": lambda: X @ pt.stack(scalars()),
    "concatenated": lambda: X @ pt.concatenate([b(1, "a"), b(2)]),
    "transposed": lambda: pt.dot(b(), X.T),
    "column": lambda: (X @ b((3, 1))).ravel(),
    "einsum": lambda: pt.einsum("ij,j->i", X, b()),
    "tensordot": lambda: pt.tensordot(X, b(), axes=1),
    "data": lambda: pm.Data("X", X, dims=("row", "column")) @ b(),
    "pandas": lambda: pm.math.dot(pd.DataFrame(X), b()),
    "offset": lambda: X @ b() + np.log(EXPOSURE),
    "indexed": lambda: b(12)[GROUP],
    "table": lambda: b((12, 5))[GROUP, OTHER],
    "indexed twice": lambda: (lambda v: v[GROUP] - v[OTHER])(b(12)),
    "less their mean": lambda: (lambda v: b((), "a") + (v - v.mean())[GROUP])(b(12)),
    "slopes by group": lambda: (b((12, 3))[GROUP] * X).sum(-1),
    "reference level": lambda: pt.set_subtensor(pt.zeros(12)[1:], b(11))[GROUP],
    "incremented": lambda: pt.inc_subtensor((X @ b())[GROUP], b((), "a")),
    "switch on data": lambda: (lambda v: pt.switch(X[:, 1] > 0, v[0], v[1] * X[:, 2]))(b(2)),
    "cumulative": lambda: b(12).cumsum()[GROUP] / 3,
    "sparse": lambda: pytensor.sparse.structured_dot(sparse_design(), b((12, 1)))[:, 0],
    "sparse dot": lambda: pytensor.sparse.dot(sparse_design(), b(12)),
    "positive slope": lambda: b((), "a") + pt.exp(b(())) * X[:, 1],
    "positive after index": lambda: b((), "a") + pt.exp(b(12)[GROUP]) * X[:, 1] / 3,
    "ones like": lambda: (lambda v: v[0] * pt.ones_like(X @ v) + X @ v)(b()),
}


@pytest.mark.parametrize("name", PREDICTORS)
def test_predictor(name):
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=PREDICTORS[name](), observed=Y)
    posterior = assert_read_exactly(model)
    assert families(posterior) == [("Bernoulli", "logit")]
    assert not posterior.layout.structure.priors.other_terms


@pytest.mark.parametrize(
    "mean", [lambda eta, t: pt.exp(eta + pt.log(t)), lambda eta, t: t * pt.exp(eta)]
)
def test_exposure_which_may_be_zero(mean):
    exposure = np.where(np.arange(60) % 7 == 0, 0.0, EXPOSURE)
    with pm.Model() as model:
        pm.Poisson("y", mean(X @ b(), exposure), observed=Y * (exposure > 0))
    assert families(assert_read_exactly(model)) == [("Poisson", "log")]


def test_matrix_outcome_by_broadcasting():
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=b(12)[:, None] - b(5, "c"), observed=Y.reshape(12, 5))
    assert assert_read_exactly(model).layout.parts[0].design.model_rows == 60


def test_column_outcome_is_never_quietly_reshaped():
    with pm.Model() as model:
        try:
            pm.Bernoulli("y", logit_p=X @ b(), observed=Y[:, None])
            model.point_logps()
        except ValueError, AssertionError, pm.exceptions.ShapeError:
            pytest.skip("PyMC refuses this shape itself")
    assert assert_read_exactly(model).layout.parts[0].design.model_rows == 3600


def test_two_likelihoods_share_coefficients():
    with pm.Model() as model:
        beta = b()
        pm.Bernoulli("y", logit_p=X @ beta, observed=Y)
        pm.Poisson("z", pt.exp(X[:30] @ beta + b(12, "c")[GROUP[:30]]), observed=EXPOSURE[:30])
    assert families(assert_read_exactly(model)) == [("Bernoulli", "logit"), ("Poisson", "log")]


@pytest.mark.parametrize(
    "weigh", [lambda x: EXPOSURE * x, lambda x: 0.5 * (EXPOSURE * x).sum(), lambda x: x @ EXPOSURE]
)
def test_case_weights_through_a_potential(weigh):
    with pm.Model() as model:
        pm.Potential("y", weigh(pm.logp(pm.Bernoulli.dist(logit_p=X @ b()), Y)))
    assert len(assert_read_exactly(model).layout.parts[0].design.is_shared) == 1


def test_dims_model():
    import pymc.dims as pmd

    with pm.Model(coords={"row": range(60), "column": range(3), "group": range(12)}) as model:
        data = pmd.Data("X", X, dims=("row", "column"))
        group = pmd.Data("group_of", GROUP, dims=("row",))
        effects = pmd.Normal("effects", 0, pmd.HalfNormal("tau"), dims=("group",))
        mean = data.dot(pmd.Normal("b", dims=("column",))) + effects.isel(group=group)
        observed = pmd.as_xtensor(X[:, 1] + Y, dims=("row",))
        pmd.Normal("y", mean, pmd.HalfNormal("sigma"), observed=observed)
    posterior = assert_read_exactly(model)
    assert families(posterior) == [("Normal", "identity")]
    assert len(posterior.layout.structure.effects.coordinate) == 12


def test_sparse_design_stays_sparse():
    rng = np.random.default_rng(0)
    matrix = sp.random(3000, 400, density=0.01, format="csr", rng=rng)
    with pm.Model() as model:
        eta = pytensor.sparse.dot(pytensor.sparse.as_sparse_variable(matrix), b(400))
        pm.Bernoulli("y", logit_p=eta, observed=rng.integers(0, 2, 3000))
    design = BIWLSMetropolis(model=model).posterior.layout.parts[0].design
    assert design.dense.count == 0
    assert design.entries.value.size == matrix.nnz


LOOKALIKES = {
    "Floor": lambda: pm.math.sigmoid(pt.floor(X @ b())),
    "Sin": lambda: pm.math.sigmoid(3 * pt.sin(X @ b())),
    "Pow|Sqr": lambda: pm.math.sigmoid((X @ b()) ** 2 - 1),
    "LT|GT": lambda: pt.switch(X[:, 1] < b(()), 0.2, 0.8),
}


@pytest.mark.parametrize("operation", LOOKALIKES)
def test_lookalike_is_refused_by_name(operation):
    with pm.Model():
        pm.Bernoulli("y", p=LOOKALIKES[operation](), observed=Y)
        with pytest.raises(UnsupportedModelError, match=f"'y' .* ({operation})"):
            BIWLSMetropolis()


def test_mixture_is_refused():
    with pm.Model():
        pm.NormalMixture("y", [0.5, 0.5], X @ b((3, 2)), 1, observed=X[:, 1])
        with pytest.raises(UnsupportedModelError, match="Mixture"):
            BIWLSMetropolis()


@pytest.mark.parametrize("bound", [1, 30])
def test_clipped_predictor_is_not_mistaken_for_a_logit(bound):
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=pt.clip(X @ b(), -bound, bound), observed=Y)
    assert families(assert_read_exactly(model)) == [("Bernoulli", "its own")]


CURVES = [None, None, None, pt.tanh, pt.floor, pt.sqr, pt.softplus, lambda x: pt.maximum(x, 0)]


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(sorted(set(PREDICTORS) - {"data"})), min_size=1, max_size=3),
    st.sampled_from(CURVES),
    st.sampled_from([-1.0, 0.3, X[:, 2]]),
)
def test_random_predictor_is_read_exactly_or_refused(pieces, curve, weight):
    with pm.Model() as model:
        terms = []
        for number, piece in enumerate(pieces):
            with pm.Model(f"part{number}"):
                terms.append(PREDICTORS[piece]())
        terms[0] = weight * (curve(terms[0]) if curve else terms[0])
        pm.Bernoulli("y", logit_p=sum(terms), observed=Y)
    try:
        assert_read_exactly(model, spread=0.3)
    except UnsupportedModelError as refusal:
        assert curve is not None
        assert "pass through" in str(refusal)
