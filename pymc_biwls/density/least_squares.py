"""Replace the rows of a linear regression by a few that give the same sum of squares."""

from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp
from scipy.linalg import lapack

from pymc_biwls.regression import Predictor

_CHUNK, _PANEL = 4096, 32  # rows, and columns, that are reflected at a time
_MOST_SPARSE_COLUMNS = 100  # more are group effects, whose sparsity is worth more
_CLOSE_FIT = 1e-8  # residuals this small beside the outcomes would drown in the rounding of R


def compressed(
    parts: list[Predictor], outcomes: Sequence[np.ndarray]
) -> tuple[list[Predictor], Sequence[np.ndarray]]:
    """With [X y] = QR, the rows of R have the residual sum of squares of [X y] at every β.

    That is all that matters if the other predictors are constant; if not, nothing is changed.
    """
    mean, *others = parts
    dense, sparse = mean.dense, mean.sparse
    rows, width = sparse.shape[0], len(dense) + sparse.shape[1] + 1
    is_worthwhile = rows > max(20 * width, 256) and sparse.shape[1] <= _MOST_SPARSE_COLUMNS
    if not (is_worthwhile and all(part.is_constant() for part in others)):
        return parts, outcomes

    def factored(guess: np.ndarray) -> np.ndarray:
        """R, from the residuals of a `guess` at β."""
        factor, size = np.zeros((0, width)), max(_CHUNK, 4 * width)
        for first in range(0, rows, size):
            chunk = slice(first, first + size)
            parts = [*(x[chunk] for x in dense), sparse[chunk].T.toarray(), outcomes[0][chunk]]
            columns = np.vstack(parts, dtype=float)
            columns[-1] -= guess @ columns[:-1]
            reflected = lapack.dgeqrt(min(width, _PANEL), np.hstack([factor.T, columns]).T)[0]
            factor = np.triu(reflected[:width])
        factor[:, -1] += factor[:, :-1] @ guess
        return factor

    factor = factored(np.zeros(width - 1))
    if abs(factor[-1, -1]) < _CLOSE_FIT * np.linalg.norm(factor[:, -1]):
        factor = factored(np.linalg.lstsq(factor[:, :-1], factor[:, -1])[0])
    *columns, outcome = factor.T * np.sqrt(width / rows)  # each row will count rows / width times

    def part(dense: list[np.ndarray], multipliers: np.ndarray) -> Predictor:
        return Predictor(dense, sp.csr_array((width, 0)), multipliers, multipliers[:0])

    shortened = [
        part([x[:width] for x in other.dense], other.dense_multipliers) for other in others
    ]
    first = part(columns, mean.multipliers)
    return [first, *shortened], [outcome]
