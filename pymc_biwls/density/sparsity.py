"""Hold each column as a pass reads it fastest, whichever way the user held it."""

import numpy as np
import scipy.sparse as sp

from pymc_biwls.matrices import DENSE_SHARE
from pymc_biwls.regression import Predictor

_SPARSE_BELOW = 0.07  # the share of rows under which a column is worth taking out of a dense block
_WORTH_THINNING = 50_000  # entries


def stored_for_speed(predictor: Predictor, mixing: sp.csr_array) -> tuple[Predictor, sp.csr_array]:
    """The same predictor, and `mixing` with any multiplier that it gains."""
    dense, sparse, dense_numbers, sparse_numbers = predictor
    rows, dense = sparse.shape[0], list(dense)
    is_full = np.bincount(sparse.indices, minlength=sparse.shape[1]) >= DENSE_SHARE * rows
    if is_full.any():
        dense += list(sparse[:, is_full].T.toarray())
        dense_numbers = np.append(dense_numbers, sparse_numbers[is_full])
        sparse, sparse_numbers = sparse[:, ~is_full], sparse_numbers[~is_full]
    if levels := _usual_levels(dense, rows):
        rare = [_departures(dense[k], level) for k, level in levels.items()]
        sparse, moved = sp.hstack([sparse, *rare], format="csr"), dense_numbers[list(levels)]
        sparse_numbers = np.append(sparse_numbers, moved)
        dense = [column for k, column in enumerate(dense) if k not in levels]
        dense_numbers = np.delete(dense_numbers, list(levels))
        if (usual := sp.csr_array([list(levels.values())]) @ mixing[moved]).nnz:
            dense.append(np.broadcast_to(1.0, rows))
            dense_numbers = np.append(dense_numbers, mixing.shape[0])
            mixing = sp.vstack([mixing, usual], format="csr")
    return Predictor(dense, sparse, dense_numbers, sparse_numbers), mixing


def _usual_levels(dense: list[np.ndarray], rows: int) -> dict[int, float]:
    """The columns that nearly always have one value, as rare dummies do, if they are many."""
    if rows * len(dense) < _WORTH_THINNING:
        return {}
    levels, saving = {}, 0.0
    for k, column in enumerate(dense):
        sample = column[:: rows // 64 + 1]
        level = float(np.partition(sample, len(sample) // 2)[len(sample) // 2])
        if np.mean(sample == level) > 0.8 and (share := np.mean(column != level)) < _SPARSE_BELOW:
            levels[k] = level
            saving += 1 - share / _SPARSE_BELOW
    return levels if saving > 2 + 0.15 * len(dense) else {}


def _departures(column: np.ndarray, level: float) -> sp.csc_array:
    (rows,) = np.nonzero(column != level)
    entries = column[rows].astype(float) - level, rows, [0, len(rows)]
    return sp.csc_array(entries, shape=(len(column), 1))
