"""Each effect's conditional under the working Gaussian, given the head and earlier effects."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from pymc_biwls.compat.csr import CSR
from pymc_biwls.density.density import WorkingModel
from pymc_biwls.geometry.curvature import Curvature
from pymc_biwls.geometry.transport import BATCH, Conditionals
from pymc_biwls.matrices import (
    Factor,
    Matrix,
    Squared,
    compact,
    dense,
    diagonal,
    factored,
    is_small,
    lower_entries,
    rows_scaled,
)
from pymc_biwls.native.routine import bind, loop
from pymc_biwls.native.vector_math import VECTORS, add, dot
from pymc_biwls.regression import FEW_LINKS, Structure
from pymc_biwls.sparse_cholesky import Sparse

_WEAKEST = 1e-4  # a scale is held no smaller than this many of its effect's data sds


class _Eliminated(NamedTuple):
    """`shifts` solve for the effects' slope, then for their coupling to each head coordinate."""

    shifts: np.ndarray
    weight: np.ndarray
    head_coupling: np.ndarray
    coupling: Sparse
    loadings: np.ndarray


def eliminate(
    curvature: Curvature, model: WorkingModel, head_mixing: Matrix
) -> tuple[Conditionals, np.ndarray, np.ndarray]:
    """The effects' conditionals, the head precision they take, and their weight on the scales."""
    structure, mixing = curvature.structure, curvature.effect_mixing
    effects, gram = structure.effects, model.gram
    data = gram.between(mixing) if isinstance(gram, Squared) else compact(mixing.T @ gram @ mixing)
    prior, prior_mean = curvature.effect_prior(model.coordinates)
    least = _WEAKEST * np.sqrt(prior / np.maximum(data.diagonal(), 1e-8))
    scale = model.values[effects.scale]
    scale = np.where(np.abs(scale) > least, scale, least)
    standardise = _standardiser(structure, model.values, scale)

    coefficients, own = model.values[effects.coordinate], prior / scale
    prior_slope = standardise.T @ (prior * (prior_mean - standardise @ coefficients))
    coupled = dense(mixing.T @ (gram @ head_mixing))
    right = np.column_stack([mixing.T @ model.scores + prior_slope, coupled])
    if isinstance(gram, Squared):
        found = _by_low_rank(data.root, own / scale, gram.between(head_mixing).root, right)
    else:
        precision = data + standardise.T @ rows_scaled(standardise, prior)
        found = _by_cholesky(precision, rows_scaled(standardise, own), right)
    centre, weight = coefficients + found.shifts[:, 0], found.weight
    last_coupled = max(np.flatnonzero(found.head_coupling.any(axis=0)), default=-1)
    conditionals = Conditionals(
        head=structure.head,
        head_centre=model.coordinates[structure.head],
        centre=centre,
        weight=weight,
        pull=own * (standardise @ centre - prior_mean) + weight * centre,
        prior_precision=prior,
        prior_mean=prior_mean,
        head_coupling=np.ascontiguousarray(found.head_coupling.T[: last_coupled + 1]),
        coupling=found.coupling,
        loadings=found.loadings,
    )

    marginal_weight = weight / (prior + scale**2 * weight)
    information = np.bincount(effects.scale, 2 * (scale * marginal_weight) ** 2, len(model.values))
    link_weight = np.repeat(marginal_weight, np.diff(effects.link_start))
    information += np.bincount(effects.link_scale, link_weight, len(model.values))
    return conditionals, coupled.T @ found.shifts[:, 1:], information


def _by_cholesky(precision: Matrix, own_prior: Matrix, right: np.ndarray) -> _Eliminated:
    lower, solve = factored(precision)
    shifts, pivots = solve(right), lower.diagonal()
    # Row i of diag(L) L is effect i's conditional precision given all before it. Taking out its own
    # prior leaves the data's part, which does not change with its scale.
    rows = rows_scaled(lower, pivots) - own_prior
    return _Eliminated(
        shifts=shifts,
        weight=np.maximum(rows.diagonal(), 0),
        head_coupling=pivots[:, None] * (lower @ shifts[:, 1:]),
        coupling=lower_entries(rows),
        loadings=np.zeros((2, len(right), 0), dtype=np.float32),
    )


def _by_low_rank(
    root: np.ndarray, prior: np.ndarray, head_root: np.ndarray, right: np.ndarray
) -> _Eliminated:
    """For the precision R'R + diag(`prior`), where R has far fewer rows than columns."""
    is_used = root.any(axis=1)
    root, loadings = root[is_used], np.empty((2, len(prior), is_used.sum()))
    loadings[0], noise, weight = root.T, np.eye(len(root)), np.empty(len(prior))
    bind(_absorb, prior, loadings, noise, weight)()
    batches = np.pad(loadings, [(0, 0), (0, -len(prior) % BATCH), (0, 0)])
    columns, weighted = batches.reshape(2, batches.shape[1] // BATCH, BATCH, len(root))
    places = np.arange(len(columns) + 1)
    within = sp.bsr_array((weighted @ columns.mT, places[:-1], places)).tocsr()
    alone = right / prior[:, None]
    return _Eliminated(
        shifts=alone - root.T @ (noise @ (root @ alone)) / prior[:, None],
        weight=weight,
        head_coupling=loadings[1] @ head_root[is_used],
        coupling=lower_entries(within[: len(prior)]),
        loadings=np.pad(loadings.astype(np.float32), [(0, 0), (0, 0), (0, -len(root) % VECTORS)]),
    )


@loop
def _absorb(prior: np.ndarray, loadings: np.ndarray, noise: np.ndarray, weight: np.ndarray) -> None:
    """From the last effect up, integrate each into the rows' `noise`, held as its precision."""
    for i in range(len(prior) - 1, -1, -1):
        column, weighted = loadings[0, i], loadings[1, i]
        for k in range(len(noise)):
            weighted[k] = dot(noise[k], column)
        weight[i] = max(dot(weighted, column), 0.0)
        for k in range(len(noise)):
            add(noise[k], -weighted[k] / (prior[i] + weight[i]), weighted)


def _standardiser(structure: Structure, values: np.ndarray, scale: np.ndarray) -> Matrix:
    """The matrix that takes the effects' coefficients to their coordinates."""
    effects, size = structure.effects, len(scale)
    inverse = term = unscale = diagonal(1 / scale)
    if len(effects.link_source):
        rank = np.zeros(structure.size, dtype=int)
        rank[effects.coordinate] = np.arange(size)
        entries = values[effects.link_scale], rank[effects.link_source], effects.link_start
        links = CSR(entries, (size, size))
        is_series = np.diff(effects.link_start).max() > max(FEW_LINKS, size / 100)
        if is_series or is_small(size, size):
            return compact(Factor(np.diag(scale) + links.toarray()).solve(np.eye(size)))
        while (term := -unscale @ (links @ term)).data.any():  # links are triangular
            inverse = inverse + term
    return inverse
