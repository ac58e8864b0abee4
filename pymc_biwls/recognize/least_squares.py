"""Replace the rows of a linear regression by a few that give the same sum of squares."""

from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp

from pymc_biwls.design import Columns
from pymc_biwls.recognize.columns import LabelledColumns

_CHUNK = 4096
_MOST_SPARSE_COLUMNS = 100  # more are group effects, whose sparsity is worth more
_CLOSE_FIT = 1e-8  # residuals this small beside the outcomes would drown in the rounding of R


def compressed(
    parts: list[LabelledColumns], outcomes: Sequence[np.ndarray]
) -> tuple[list[LabelledColumns], Sequence[np.ndarray]]:
    """With [X y] = QR, the rows of R have the residual sum of squares of [X y] at every β.

    That is all that matters if the other predictors are constant; if not, nothing is changed.
    """
    mean, *others = parts
    dense, sparse = mean.columns
    rows, width = sparse.shape[0], len(dense) + sparse.shape[1] + 1
    is_worthwhile = rows > max(20 * width, 256) and sparse.shape[1] <= _MOST_SPARSE_COLUMNS
    if not (is_worthwhile and all(part.columns.is_constant() for part in others)):
        return parts, outcomes

    def factored(guess: np.ndarray) -> np.ndarray:
        """R, from the residuals of a `guess` at β."""
        factor, size = np.zeros((0, width)), max(_CHUNK, 4 * width)
        for first in range(0, rows, size):
            chunk = slice(first, first + size)
            parts = [*(x[chunk] for x in dense), sparse[chunk].toarray(), outcomes[0][chunk]]
            columns = np.column_stack(parts).astype(float, copy=False)
            columns[:, -1] -= columns[:, :-1] @ guess
            factor = np.linalg.qr(np.vstack([factor, columns]), mode="r")
        factor[:, -1] += factor[:, :-1] @ guess
        return factor

    factor = factored(np.zeros(width - 1))
    if abs(factor[-1, -1]) < _CLOSE_FIT * np.linalg.norm(factor[:, -1]):
        factor = factored(np.linalg.lstsq(factor[:, :-1], factor[:, -1])[0])
    *columns, outcome = factor.T * np.sqrt(width / rows)  # each row will count rows / width times

    def part(dense: list[np.ndarray], atoms: np.ndarray) -> LabelledColumns:
        return LabelledColumns(Columns(dense, sp.csr_array((width, 0))), atoms, atoms[:0])

    shortened = [
        part([x[:width] for x in other.columns.dense], other.dense_atoms) for other in others
    ]
    return [part(columns, np.append(mean.dense_atoms, mean.sparse_atoms)), *shortened], [outcome]
