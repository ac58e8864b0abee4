"""Replace the rows of a linear regression by a few that give the same sum of squares."""

from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp

from pymc_biwls.design import Columns
from pymc_biwls.recognize.columns import LabelledColumns

_CHUNK = 4096
_MOST_SPARSE_COLUMNS = 100  # more are group effects, whose sparsity is worth more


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

    factor, size = np.zeros((0, width)), max(_CHUNK, 4 * width)
    for first in range(0, rows, size):
        chunk = slice(first, first + size)
        columns = [
            *(column[chunk] for column in dense),
            sparse[chunk].toarray(),
            outcomes[0][chunk],
        ]
        factor = np.linalg.qr(np.vstack([factor, np.column_stack(columns)]), mode="r")
    *columns, outcome = factor.T * np.sqrt(width / rows)  # each row will count rows / width times

    def part(dense: list[np.ndarray], atoms: np.ndarray) -> LabelledColumns:
        return LabelledColumns(Columns(dense, sp.csr_array((width, 0))), atoms, atoms[:0])

    shortened = [
        part([x[:width] for x in other.columns.dense], other.dense_atoms) for other in others
    ]
    return [part(columns, np.append(mean.dense_atoms, mean.sparse_atoms)), *shortened], [outcome]
