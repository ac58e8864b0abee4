"""The density, the whitening, the factors and the warm-up, each on its own."""

import ast
from pathlib import Path

import numpy as np
import pymc as pm
import pytest
import scipy.sparse as sp
from scipy.stats import multivariate_normal, norm

import pymc_biwls
from pymc_biwls import BIWLSMetropolis, explain
from pymc_biwls.compat.csr import CSR
from pymc_biwls.density import design, layout, least_squares
from pymc_biwls.density.density import Density
from pymc_biwls.density.leaves import Leaves
from pymc_biwls.geometry.curvature import Curvature
from pymc_biwls.geometry.mode import climb
from pymc_biwls.geometry.whitening import Whitening
from pymc_biwls.matrices import dense, factored
from pymc_biwls.mcmc.batch import STATISTICS, Batch
from pymc_biwls.mcmc.warmup import Adaptation, WarmUp
from pymc_biwls.recognize.reader import recognize
from tests.checks import assert_read_exactly, logistic_model
from tests.test_priors import X, Y, nested

PACKAGE = Path(pymc_biwls.__file__).parent


def test_density_and_metric_of_a_linear_model():
    with pm.Model() as model:
        pm.Normal("y", X @ pm.Normal("b", 1, [1, 2, 0.5]), 2, observed=Y)
    density = Density(layout.lay_out(recognize(model).regression), {})
    precision = np.diag([1, 0.25, 4])
    points = np.random.default_rng(0).standard_normal((4, 3))
    results = [density.at(b) for b in points]  # later calls must leave earlier results alone
    prior = multivariate_normal(np.ones(3), np.linalg.inv(precision))
    expected = prior.logpdf(points) + norm.logpdf(Y, points @ X.T, 2).sum(axis=1)
    assert np.ptp([log_f for log_f, _ in results] - expected) < 1e-10
    gradients = (Y - points @ X.T) @ X / 4 + (1 - points) @ precision
    np.testing.assert_allclose([gradient for _, gradient in results], gradients)
    root = climb(Curvature(density), points[0]).metric.root.matrix
    np.testing.assert_allclose(root @ root.T, np.linalg.inv(precision + X.T @ X / 4))


def test_whitening_inverts_and_knows_its_jacobian():
    with pm.Model():
        pm.Bernoulli("y", logit_p=pm.Normal("a") + nested(), observed=Y)
        posterior = BIWLSMetropolis().posterior
    whitening = Whitening(posterior.modes[0].metric, Leaves(posterior.layout, {}))
    u = np.random.default_rng(0).standard_normal(12)
    x, log_jacobian = whitening.colour(u)
    np.testing.assert_allclose(np.append(*whitening.whiten(x)), [*u, log_jacobian])
    slopes = [(whitening.colour(u + h)[0] - x) / 1e-7 for h in 1e-7 * np.eye(12)]
    assert np.linalg.slogdet(slopes)[1] == pytest.approx(log_jacobian, abs=1e-4)


@pytest.mark.parametrize(
    ("size", "share", "is_sparse"),
    [(20, 0.1, False), (300, 0, True), (300, 0.005, True), (300, 0.2, False)],
)
@pytest.mark.parametrize("held_as", [dense, sp.csr_array])
def test_every_factor_keeps_one_contract(size, share, is_sparse, held_as):
    half = sp.random_array((size, size), density=share, rng=0)
    precision, right = half.T @ half + 2 * sp.eye_array(size), np.arange(2.0 * size).reshape(-1, 2)
    lower, solve = factored(held_as(precision))
    assert sp.issparse(lower) == is_sparse
    assert not np.triu(dense(lower), 1).any()
    np.testing.assert_allclose(dense(lower.T @ lower), dense(precision), atol=1e-8)
    np.testing.assert_allclose(precision @ solve(right), right, atol=1e-6)


@pytest.mark.parametrize(
    "formula",
    [
        lambda a, b: a @ b.T,
        lambda a, b: a.T @ dense(b),
        lambda a, b: dense(a).T @ b,
        lambda a, b: (a - 2 * b).T / 3,
        lambda a, b: abs(a.T)[::2, [3, 1]],
        lambda a, b: (0 * a) @ b.T,
    ],
)
def test_the_quick_sparse_array_computes_as_numpy_does(formula):
    a, b = (sp.random_array((30, 20), density=0.2, rng=k) for k in range(2))
    np.testing.assert_allclose(dense(formula(CSR(a), CSR(b))), formula(dense(a), dense(b)))


@pytest.mark.parametrize("as_matrix", [False, True])
def test_a_large_factor_without_a_scale_stays_out_of_the_head(as_matrix):
    group = np.arange(1500) % 300
    with pm.Model() as model:
        b = pm.Normal("b", shape=300)
        eta = (group[:, None] == np.arange(300)) @ b if as_matrix else b[group]
        pm.Bernoulli("y", logit_p=pm.Normal("a") + eta, observed=np.arange(1500) % 7 < 3)
    assert len(assert_read_exactly(model, spread=0.2).layout.structure.head) == 1


@pytest.mark.parametrize("accept", [1.0, 0.5])
def test_warm_up_is_short_only_while_proposals_are_accepted(accept):
    posterior, rng = BIWLSMetropolis(model=logistic_model(X, Y)).posterior, np.random.default_rng(0)
    warm_up = WarmUp(Curvature(Density(posterior.layout, {})))
    state = first = Adaptation(posterior.modes[0].metric)
    while state.wanted:
        u, statistics = rng.standard_normal((state.wanted, 3)), np.zeros(len(STATISTICS))
        statistics[0] = accept
        x = state.metric.offset + state.metric.root.colour(u.T).T
        statistics = np.tile(statistics, (len(u), 1))
        state = warm_up.update(state, Batch(x, statistics, -u, statistics[:, :1]))
    assert (state.done == 24, state.scheme.substeps == 1) == (accept == 1,) * 2
    assert first == Adaptation(first.metric)


def test_explain_lays_nothing_out(monkeypatch):
    monkeypatch.setattr(design.Design, "__init__", lambda *arguments: pytest.fail("a design"))
    monkeypatch.setattr(least_squares, "lapack", None)
    with pm.Model():
        x = np.arange(5000) % 7
        pm.Normal("y", pm.Normal("b") * x, pm.HalfNormal("sigma"), observed=np.sin(x))
        assert explain().likelihoods["rows"].tolist() == [5000]


def sources(*spared):
    files = [x for x in PACKAGE.rglob("*.py") if x.parent.name not in spared]
    return [
        (x.relative_to(PACKAGE), node)
        for x in files
        for node in ast.walk(ast.parse(x.read_bytes()))
    ]


def test_only_compat_reaches_into_dependencies():
    for path, node in sources("compat", "benchmark"):
        if isinstance(node, ast.ImportFrom):
            assert not node.module.startswith(("pymc.", "pytensor.link.numba")), path
            assert not any(alias.name.startswith("_") for alias in node.names), path
        if isinstance(node, ast.Attribute) and node.attr[0] == "_" != node.attr[1]:
            is_ours = getattr(node.value, "id", "") in ("self", "scout", "part")
            assert is_ours or node.attr in ("_replace", "_fields", "_make"), (path, node.attr)


LAYERS = """
benchmark sampling step results shortlist chunked chain symbolic posterior check explanation
recognize mcmc geometry density regression matrices sparse_cholesky families heartbeat native
bambi_models evaluation compat errors
"""


def test_imports_point_down():
    rank = LAYERS.split().index
    for path, node in sources():
        is_ours = isinstance(node, ast.ImportFrom) and node.module.startswith("pymc_biwls.")
        if is_ours and str(path) != "__init__.py":
            assert rank(path.with_suffix("").parts[0]) <= rank(node.module.split(".")[1]), path
