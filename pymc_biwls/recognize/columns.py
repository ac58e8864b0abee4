"""Split a predictor's form into dense and sparse columns."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from pymc_biwls.design import Columns
from pymc_biwls.recognize.forms import ONE, Form, Term, merged

_DENSE_FROM = 0.2  # the share of rows from which a dense column is the faster
_LOWEST_OFFSET = -1e3  # as good as minus infinity under any link, but zero times it is zero


class LabelledColumns(NamedTuple):
    columns: Columns
    dense_atoms: np.ndarray
    sparse_atoms: np.ndarray


def split_columns(form: Form) -> LabelledColumns:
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
        for atom, column in zip(atoms[is_full].tolist(), matrix[:, is_full].T.toarray(), strict=True):
            add(atom, column)
        matrix, atoms = Term(matrix[:, ~is_full], atoms[~is_full])
    offset = np.where(form.offset == -np.inf, _LOWEST_OFFSET, form.offset)
    add(ONE, np.broadcast_to(offset, form.size))

    dense = {atom: column for atom, column in dense.items() if column[:64].any() or column.any()}
    return LabelledColumns(
        Columns(list(dense.values()), matrix), np.array(list(dense), dtype=np.int64), atoms
    )
