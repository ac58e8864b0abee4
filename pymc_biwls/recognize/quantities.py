"""The numbered quantities of which atoms are made, and products of forms."""

import numpy as np
import scipy.sparse as sp
from pytensor.graph.basic import Variable

from pymc_biwls.recognize.forms import ONE, Form, Term, atoms_of, merged, split, term_from_entries


class Quantities:
    """Numbers 1 to `coordinates` are the coordinates. Later ones are given out as needed, to

    - the elements of a *leaf*, a small graph that is not linear;
    - the *product* of two factors;
    - the elements of a *bundle*, a linear form that then passes through an index or a design
      matrix as one column for each element.

    An atom's base is 1, a coordinate or a bundle. Its factor is anything but a bundle.
    """

    def __init__(self, coordinates: int) -> None:
        self.coordinates = coordinates
        self.count = coordinates + 1
        self.leaves: dict[Variable, np.ndarray] = {}
        self.products: dict[int, int] = {}
        self._bundles: list[tuple[np.ndarray, Term]] = []

    def _new(self, count: int) -> np.ndarray:
        self.count += count
        return np.arange(self.count - count, self.count)

    def leaf(self, variable: Variable, shape: tuple[int, ...]) -> Form:
        if variable not in self.leaves:
            self.leaves[variable] = self._new(int(np.prod(shape)))
        return Form.of_atoms(atoms_of(self.leaves[variable], ONE), shape)

    def times(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """The numbers of the products of two arrays of factors."""
        low, high = np.minimum(left, right), np.maximum(left, right)
        pairs, inverse = np.unique(atoms_of(low, high)[low != ONE], return_inverse=True)
        unseen = [pair for pair in pairs.tolist() if pair not in self.products]
        self.products.update(zip(unseen, self._new(len(unseen)).tolist(), strict=True))
        high[low != ONE] = np.array([self.products[pair] for pair in pairs.tolist()], int)[inverse]
        return high

    def bundle(self, form: Form) -> np.ndarray:
        """One atom for each element of `form`, less its offset."""
        matrix, atoms = term = form.as_term()
        if (np.diff(matrix.indptr) == 1).all() and (matrix.data == 1).all():
            return atoms[matrix.indices]
        term = self.expanded(term)
        self._bundles.append((self._new(form.size), term))
        return atoms_of(ONE, self._bundles[-1][0])

    def expanded(self, term: Term) -> Term:
        """`term` with every bundle replaced by what it stands for."""
        factor, base = split(term.atoms)
        if (base <= self.coordinates).all():
            return term
        plain = np.flatnonzero(base <= self.coordinates)
        rows, atoms, weights = [plain], [term.atoms[plain]], [np.ones(len(plain))]
        for numbers, definition in self._bundles:
            members = np.flatnonzero((base >= numbers[0]) & (base <= numbers[-1]))
            if len(members):
                part = definition.matrix[base[members] - numbers[0]].tocoo()
                inner_factor, inner_base = split(definition.atoms[part.col])
                rows.append(members[part.row])
                atoms.append(atoms_of(self.times(factor[rows[-1]], inner_factor), inner_base))
                weights.append(part.data)
        row, atom, weight = map(np.concatenate, (rows, atoms, weights))
        meaning = term_from_entries(row, atom, weight, len(base))
        return Term(sp.csr_array(term.matrix @ meaning.matrix), meaning.atoms)

    def product(self, scale: Form, form: Form) -> Form:
        """The element-wise product, in which the coordinates in `scale` become factors."""
        shape = np.broadcast_shapes(scale.shape, form.shape)
        matrix, atoms = self.expanded(scale.as_term())
        factors = Term(matrix, atoms_of(self.times(*split(atoms)), ONE))
        scale = Form(scale.shape, (factors,), scale.offset).broadcast(shape)
        form = form.broadcast(shape)

        terms: list[Term] = []
        if scale.offset.any():
            terms += form.scaled(scale.offset.reshape(shape if scale.offset.ndim else ())).terms
        if form.offset.any():
            terms += scale.scaled(form.offset.reshape(shape if form.offset.ndim else ())).terms
        left, right = scale.terms[0].matrix.tocoo(), merged(form.terms, form.size)
        # Every entry on the left meets every entry of the same row on the right.
        pairs = right.matrix[left.row].tocoo()
        factor, base = split(right.atoms[pairs.col])
        factor = self.times(split(factors.atoms)[0][left.col[pairs.row]], factor)
        weight = left.data[pairs.row] * pairs.data
        terms.append(
            term_from_entries(left.row[pairs.row], atoms_of(factor, base), weight, form.size)
        )
        return Form(shape, tuple(terms), scale.offset * form.offset)
