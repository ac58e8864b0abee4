"""Sparse products by runs, and the layouts that a pass reads, give the plain results."""

import cloudpickle
import numpy as np
import pymc as pm
import pytest
import scipy.sparse as sp
from scipy.special import expit

from pymc_biwls.density.columns import ColumnsByRow
from pymc_biwls.density.density import Density
from pymc_biwls.density.layout import lay_out
from pymc_biwls.density.runs import ONLY_BLOCK, Runs, add_product, add_transposed
from pymc_biwls.native.routine import bind
from pymc_biwls.recognize.reader import recognize


@pytest.mark.parametrize("seed", range(5))
def test_products_of_stretches_that_meet_and_overlap(seed):
    rng, size = np.random.default_rng(seed), 300
    steps = rng.choice([0, 1, 1, 2], (3, size)).repeat(rng.integers(1, 20, size), axis=1)
    columns = steps[:, :size].cumsum(axis=1) % size
    places = np.tile(np.arange(size), 3), columns.ravel()
    matrix = sp.csr_array((rng.normal(size=3 * size), places), shape=(size, size))
    runs, x = Runs.of(matrix), rng.normal(size=size)
    assert set(runs.runs[:, -1]) == {0, 1} and len(runs.row)
    for product, expected in [(add_product, matrix @ x), (add_transposed, matrix.T @ x)]:
        bind(product, runs, ONLY_BLOCK, x, result := np.ones(size))()
        np.testing.assert_allclose(result, 1 + expected, atol=1e-12)


def _logistic(X, predictor):
    """The layout, once the density is seen to have the gradient of a logistic regression on X."""
    rng = np.random.default_rng(0)
    y, beta = rng.integers(2, size=len(X)), rng.normal(0, 0.1, X.shape[1])
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=predictor(pm.Normal("b", shape=X.shape[1])), observed=y)
    layout = cloudpickle.loads(cloudpickle.dumps(lay_out(recognize(model).regression)))
    log_f, gradient = Density(layout, {}).at(beta)
    assert log_f == pytest.approx(y @ X @ beta - np.logaddexp(0, X @ beta).sum() - beta @ beta / 2)
    np.testing.assert_allclose(gradient, (y - expit(X @ beta)) @ X - beta, atol=1e-10)
    return layout


@pytest.mark.parametrize("groups, size", [(200, 4), (20, 40)])
def test_shuffled_groups_are_sorted_into_runs(groups, size):
    rng = np.random.default_rng(1)
    group, x = rng.permutation(np.arange(groups).repeat(size)), rng.normal(size=groups * size)
    X = np.eye(groups)[group] * x[:, None]
    entries = _logistic(X, lambda b: b[group] * x).parts[0].design.entries
    assert len(entries.row) < len(X) / 20


def test_a_wide_design_is_held_by_row():
    X = np.random.default_rng(2).normal(size=(301, 523))
    design = _logistic(X, lambda b: X @ b).parts[0].design
    assert isinstance(design.dense, ColumnsByRow)
    np.testing.assert_allclose(design.plain_gram(), X.T @ X / len(X), atol=1e-12)
    part = design.part(rows := np.array([300, 2, 256]))
    np.testing.assert_array_equal(part.dense.matrix()[:, :3], X[rows].T)
