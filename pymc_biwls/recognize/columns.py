"""Split a predictor's form into dense and sparse columns."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from pymc_biwls.design import Columns
from pymc_biwls.recognize.forms import ONE, Form, Term, merged
from pymc_biwls.recognize.quantities import Quantities

_DENSE_FROM = 0.2  # the share of rows from which a dense column is the faster
_SPARSE_BELOW = 0.07  # the same for a column that is dense already
_WORTH_THINNING = 50_000  # entries
_LOWEST_OFFSET = -1e30  # as good as minus infinity under any link, but zero times it is zero


class LabelledColumns(NamedTuple):
    columns: Columns
    dense_atoms: np.ndarray
    sparse_atoms: np.ndarray


def split_columns(form: Form, quantities: Quantities) -> LabelledColumns:
    """One column for each atom that `form` uses; dense ones are views of the user's data."""
    dense: dict[int, np.ndarray] = {}

    def add(atom: int, column: np.ndarray) -> None:
        dense[atom] = np.add(dense[atom], column, dtype=float) if atom in dense else column

    sparse_terms = []
    for term in form.terms:
        if sp.issparse(term.matrix):
            sparse_terms.append(term)
        else:
            for atom, column in zip(term.atoms.tolist(), term.matrix.T, strict=True):
                add(atom, column)

    matrix, atoms = merged(sparse_terms, form.size)
    is_full = np.bincount(matrix.indices, minlength=len(atoms)) >= _DENSE_FROM * form.size
    if is_full.any():
        for atom, column in zip(
            atoms[is_full].tolist(), matrix[:, is_full].T.toarray(), strict=True
        ):
            add(atom, column)
        matrix, atoms = Term(matrix[:, ~is_full], atoms[~is_full])
    offset = np.where(form.offset == -np.inf, _LOWEST_OFFSET, form.offset)
    add(ONE, np.broadcast_to(offset, form.size))

    dense = {atom: column for atom, column in dense.items() if column[:64].any() or column.any()}
    if levels := _usual_levels(dense, form.size):
        rare = [_departures(dense.pop(atom), level) for atom, level in levels.items()]
        matrix, atoms = sp.hstack([matrix, *rare], format="csr"), np.append(atoms, list(levels))
        usual = Term(np.array([list(levels.values())]), np.array(list(levels)))
        if usual.matrix.any():
            (atom,) = quantities.bundle(Form((1,), (usual,), np.zeros(())))
            add(int(atom), np.broadcast_to(1.0, form.size))
        matrix, atoms = merged([Term(matrix, atoms)], form.size)
    return LabelledColumns(
        Columns(list(dense.values()), matrix), np.array(list(dense), dtype=np.int64), atoms
    )


def _usual_levels(dense: dict[int, np.ndarray], rows: int) -> dict[int, float]:
    """The columns that nearly always have one value, as rare dummies do, if they are many."""
    if rows * len(dense) < _WORTH_THINNING:
        return {}
    levels, saving = {}, 0.0
    for atom, column in dense.items():
        sample = column[:: rows // 64 + 1]
        level = float(np.partition(sample, len(sample) // 2)[len(sample) // 2])
        if np.mean(sample == level) > 0.8 and (share := np.mean(column != level)) < _SPARSE_BELOW:
            levels[atom] = level
            saving += 1 - share / _SPARSE_BELOW
    return levels if saving > 2 + 0.15 * len(dense) else {}


def _departures(column: np.ndarray, level: float) -> sp.csc_array:
    (rows,) = np.nonzero(column != level)
    entries = column[rows].astype(float) - level, rows, [0, len(rows)]
    return sp.csc_array(entries, shape=(len(column), 1))
