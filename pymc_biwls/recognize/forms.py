"""Arrays that are linear in *atoms*, and their algebra.

An atom is one int64 that stands for a product of two numbered quantities, a factor and a base.
`Quantities` gives out the numbers.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from pymc_biwls.families.base import Family
from pymc_biwls.matrices import Matrix

ONE = 0
"""The number of the quantity 1."""


def atoms_of(factor: np.ndarray | int, base: np.ndarray | int) -> np.ndarray:
    return (np.asarray(factor, dtype=np.int64) << 32) | base


def split(atoms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The factors and the bases of `atoms`."""
    return atoms >> 32, atoms & 0xFFFFFFFF


class Term(NamedTuple):
    """`matrix @ atoms`. A design matrix stays as the user gave it: dense or sparse, not copied."""

    matrix: Matrix
    atoms: np.ndarray


@dataclass(frozen=True)
class Form:
    """An array whose elements, in C order, are `offset` plus the sum of `terms`."""

    shape: tuple[int, ...]
    terms: tuple[Term, ...]
    offset: np.ndarray
    """One number for each element, or a single number for all."""

    @classmethod
    def fixed(cls, value: np.ndarray) -> Form:
        value = np.asarray(value, dtype=float)
        return cls(value.shape, (), value.reshape(() if value.size == 1 else -1))

    @classmethod
    def of_atoms(cls, atoms: np.ndarray, shape: tuple[int, ...]) -> Form:
        matrix = np.ones((1, 1)) if len(atoms) == 1 else sp.eye_array(len(atoms), format="csr")
        return cls(shape, (Term(matrix, atoms),), np.zeros(()))

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    def positions(self) -> np.ndarray:
        return np.arange(self.size).reshape(self.shape)

    def take(self, index: np.ndarray) -> Form:
        """The elements at the flat positions `index`, in its shape."""
        flat = np.ravel(index)
        if len(flat) == self.size and np.array_equal(flat, np.arange(self.size)):
            return self.reshaped(np.shape(index))
        terms = tuple(Term(_rows(matrix, flat), atoms) for matrix, atoms in self.terms)
        return Form(np.shape(index), terms, self.offset[flat] if self.offset.ndim else self.offset)

    def reshaped(self, shape: tuple[int, ...]) -> Form:
        return replace(self, shape=shape)

    def broadcast(self, shape: tuple[int, ...]) -> Form:
        if np.prod(shape) == self.size:
            return self.reshaped(shape)
        return self.take(np.broadcast_to(self.positions(), shape))

    def scaled(self, weight: np.ndarray | float) -> Form:
        """The product with a fixed array."""
        weight = np.asarray(weight, dtype=float)
        form = self.broadcast(np.broadcast_shapes(self.shape, weight.shape))
        if weight.size == 1:
            weight = weight.reshape(())
            if weight == 1:
                return form
            terms = [Term(matrix * np.float64(weight), atoms) for matrix, atoms in form.terms]
        else:
            weight = np.broadcast_to(weight, form.shape).ravel()
            terms = [Term(_scale_rows(matrix, weight), atoms) for matrix, atoms in form.terms]
        return Form(
            form.shape, tuple(terms), form.offset * weight if form.offset.any() else np.zeros(())
        )

    def mapped(self, matrix: sp.csr_array, shape: tuple[int, ...]) -> Form:
        """`matrix` times the flattened elements."""
        terms = tuple(Term(matrix @ own, atoms) for own, atoms in self.terms)
        return Form(shape, terms, self.mapped_offset(matrix))

    def mapped_offset(self, matrix: Matrix) -> np.ndarray:
        if not self.offset.any():
            return np.zeros(())
        return matrix @ np.broadcast_to(self.offset, self.size)

    def added_into(self, target: np.ndarray, shape: tuple[int, ...]) -> Form:
        """Zeros of `shape`, with each element added at its flat position in `target`."""
        entries = (np.ones(self.size), (np.ravel(target), np.arange(self.size)))
        return self.mapped(sp.csr_array(entries, shape=(int(np.prod(shape)), self.size)), shape)

    def summed(self, axes: Sequence[int]) -> Form:
        kept = [1 if axis in axes else length for axis, length in enumerate(self.shape)]
        target = np.broadcast_to(np.arange(int(np.prod(kept))).reshape(kept), self.shape)
        shape = tuple(length for axis, length in enumerate(self.shape) if axis not in axes)
        return self.added_into(target, shape)

    def as_term(self) -> Term:
        """All terms as one sparse term, with each atom once and no stored zeros."""
        return merged(self.terms, self.size)


class Reading(NamedTuple):
    """A likelihood, with one element for each row in every predictor and outcome."""

    family: Family
    predictors: list[Form]
    outcomes: Sequence[np.ndarray]
    origins: np.ndarray | None = None


def merged(terms: Sequence[Term], rows: int) -> Term:
    """The sum of `terms` as one sparse term, with each atom once and no stored zeros."""
    if not terms:
        return Term(sp.csr_array((rows, 0)), np.zeros(0, dtype=np.int64))
    parts = [sp.coo_array(matrix) for matrix, _ in terms]
    entry_atoms = [term.atoms[part.col] for term, part in zip(terms, parts, strict=True)]
    return term_from_entries(
        np.concatenate([part.row for part in parts]),
        np.concatenate(entry_atoms),
        np.concatenate([part.data for part in parts]),
        rows,
    )


def term_from_entries(row: np.ndarray, atom: np.ndarray, weight: np.ndarray, rows: int) -> Term:
    atoms, column = np.unique(atom, return_inverse=True)
    matrix = sp.csr_array((weight, (row, column)), shape=(rows, len(atoms)), dtype=float)
    matrix.eliminate_zeros()
    used = np.bincount(matrix.indices, minlength=len(atoms)) > 0
    return Term(matrix, atoms) if used.all() else Term(matrix[:, used], atoms[used])


def total(forms: Sequence[Form]) -> Form:
    """The sum of `forms`, broadcast together."""
    shape = np.broadcast_shapes(*(form.shape for form in forms))
    forms = [form.broadcast(shape) for form in forms]
    terms = tuple(term for form in forms for term in form.terms)
    return Form(shape, terms, np.asarray(sum(form.offset for form in forms)))


def concatenated(forms: Sequence[Form]) -> Form:
    """The flattened elements of `forms`, one after another."""
    if len(forms) == 1:
        return forms[0]
    starts = np.cumsum([0, *(form.size for form in forms)])
    parts = [
        (sp.coo_array(matrix), atoms, start)
        for form, start in zip(forms, starts, strict=False)
        for matrix, atoms in form.terms
    ]
    term = term_from_entries(
        np.concatenate([part.row + start for part, _, start in parts]),
        np.concatenate([atoms[part.col] for part, atoms, _ in parts]),
        np.concatenate([part.data for part, _, _ in parts]),
        starts[-1],
    )
    offset = np.concatenate([np.broadcast_to(form.offset, form.size) for form in forms])
    return Form((starts[-1],), (term,), offset)


def _rows(matrix: Matrix, index: np.ndarray) -> Matrix:
    if isinstance(matrix, np.ndarray) and matrix.shape == (1, 1):
        return np.broadcast_to(matrix[0, 0], (len(index), 1))
    return matrix[index]


def _scale_rows(matrix: Matrix, weight: np.ndarray) -> Matrix:
    if isinstance(matrix, np.ndarray):
        return matrix * weight[:, None]
    data = matrix.data * np.repeat(weight, np.diff(matrix.indptr))
    return sp.csr_array((data, matrix.indices, matrix.indptr), shape=matrix.shape)
