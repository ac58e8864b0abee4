"""Decide which coordinates are effects, and number the values that the mixing matrix takes."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from pytensor.graph.basic import Variable

from pymc_biwls.recognize.forms import ONE, Term, split
from pymc_biwls.recognize.quantities import Quantities
from pymc_biwls.regression import Effects, Entries


class Values(NamedTuple):
    mixing: sp.csr_array
    leaves: dict[Variable, slice]
    products: np.ndarray
    effects: Effects
    drivers: np.ndarray
    is_curved: np.ndarray
    precision: Entries
    sums: Entries


class EffectFinder:
    """Sorts the atoms in `mixing` into effects, links between effects, and plain products.

    `mixing` goes from atoms without bundles to the multipliers. `leaf_inputs` holds the coordinates
    on which each leaf depends. Outside the mask `with_effects`, a scaled coefficient is a product.
    The coordinates in `ties` become effects where they can, if they are `may_join`, and the rest
    become hyperparameters.
    """

    def __init__(
        self,
        quantities: Quantities,
        mixing: Term,
        leaf_inputs: dict[Variable, np.ndarray],
        block_size: np.ndarray,
        with_effects: np.ndarray,
        ties: tuple[Entries, Entries],
        may_join: np.ndarray,
        in_fields: np.ndarray,
    ) -> None:
        self._quantities, self._leaf_inputs = quantities, leaf_inputs
        self._matrix, self._size = mixing.matrix, quantities.coordinates
        self._factor, self._base = split(mixing.atoms)
        # Arrays over the coordinates start with an entry for the quantity 1.
        factors = np.concatenate([self._factor, *(x.factor for x in ties)])
        self._is_free = np.append(False, with_effects & ~self._reached(factors)[1])
        atom_counts = np.bincount(self._base, minlength=self._size + 1)
        self._is_scaled = np.zeros(self._size + 1, dtype=bool)
        self._is_scaled[self._base[self._factor != ONE]] = True
        # Larger variables come later and are factored first, which keeps the factor sparse.
        self._order = np.lexsort((-atom_counts[1:], block_size)) + 1
        self._own_atom, self._owner = self._match(atom_counts)
        self._is_effect = self._is_scaled & (self._own_atom >= 0)
        is_tied = np.append(False, in_fields)
        is_tied[ties[0].row] = is_tied[ties[1].column] = True
        has_room = self._is_free & ((self._own_atom >= 0) | (atom_counts == 0))
        self._is_effect |= is_tied & has_room & np.append(False, may_join)
        self._ties = [
            self._over_effects(ties[0].take(self._is_effect[ties[0].row])),
            self._over_effects(ties[1]),
        ]

    def _over_effects(self, entries: Entries) -> Entries:
        """Any other coordinate in a column becomes a part of the factor."""
        other = np.where(self._is_effect[entries.column], ONE, entries.column)
        factor = self._quantities.times(entries.factor, other)
        return entries._replace(column=entries.column - other, factor=factor)

    def hyperparameters(self, span: slice) -> np.ndarray:
        """The coordinates on which the prior and the scale of some effects depend."""
        members = np.arange(self._size + 1)[1:][span]
        factors = self._ties[0].factor[np.isin(self._ties[0].row, members)]
        return self._reached(np.append(factors, self._factor[np.isin(self._base, members)]))[1]

    def _match(self, atom_counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each coordinate's own atom, and for each other atom the effect that it links to.

        A coordinate in several atoms, as under a Cholesky factor, can be an effect if all but one
        of them share their column with the own atom of a later effect.
        """
        own_atom, owner = np.full(self._size + 1, -1), np.full(len(self._base), -1)
        single = np.flatnonzero(self._is_free[self._base] & (atom_counts[self._base] == 1))
        own_atom[self._base[single]] = single
        shared = self._is_free & (atom_counts > 1)
        if not shared.any():
            return own_atom, owner

        rng = np.random.default_rng(0)
        prints = self._matrix.T @ rng.uniform(1, 2, (self._matrix.shape[0], 2))
        column = list(map(tuple, prints.tolist()))
        atoms_by_base = defaultdict(list)
        for atom, base in enumerate(self._base.tolist()):
            atoms_by_base[base].append(atom)
        owners: dict[tuple, int] = {}
        for base in self._order[::-1].tolist():
            if shared[base]:
                atoms = atoms_by_base[base]
                unowned = [atom for atom in atoms if column[atom] not in owners] or atoms[:1]
                if len(unowned) == 1:
                    own_atom[base] = unowned[0]
                    for atom in set(atoms) - set(unowned):
                        owner[atom] = owners[column[atom]]
            if own_atom[base] >= 0 and self._is_scaled[base]:
                owners.setdefault(column[own_atom[base]], base)
        return own_atom, owner

    def _reached(self, factors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Masks of the quantities, and of the coordinates, from which `factors` are computed."""
        reached = np.zeros(self._quantities.count, dtype=bool)
        reached[factors] = True
        for pair, number in reversed(self._quantities.products.items()):
            if reached[number]:
                reached[pair >> 32] = reached[pair & 0xFFFFFFFF] = True
        drivers = reached[1 : self._size + 1].copy()
        for leaf, numbers in self._quantities.leaves.items():
            if reached[numbers].any():
                reached[numbers] = True
                drivers[self._leaf_inputs[leaf]] = True
        return reached, drivers

    def result(self) -> Values:
        size, quantities = self._size, self._quantities
        in_effect = self._is_effect[self._base]
        quantity = self._base.copy()
        quantity[~in_effect] = quantities.times(self._factor[~in_effect], self._base[~in_effect])
        curved = quantity[~in_effect & (self._factor != ONE)]
        tie_factors = [entries.factor for entries in self._ties]
        reached, drivers = self._reached(
            np.concatenate([curved, self._factor[in_effect], *tie_factors])
        )

        reached[: size + 1] = True
        position = np.cumsum(reached) - 1
        position[: size + 1] = [size, *range(size)]
        kept = np.flatnonzero(self._owner < 0)  # a link's column is already its owner's
        to_values = sp.csr_array(
            (np.ones(len(kept)), (kept, position[quantity[kept]])),
            shape=(len(quantity), reached.sum()),
        )
        products = [
            (number, pair >> 32, pair & 0xFFFFFFFF)
            for pair, number in quantities.products.items()
            if reached[number]
        ]
        leaves = {
            leaf: slice(position[numbers[0]], position[numbers[-1]] + 1)
            for leaf, numbers in quantities.leaves.items()
            if reached[numbers].any()
        }
        precision, sums = self._ties
        return Values(
            sp.csr_array(self._matrix @ to_values),
            leaves,
            position[np.array(products, dtype=int).reshape(-1, 3)],
            self._effects(position),
            np.flatnonzero(drivers),
            self._reached(curved)[1],
            precision.renumbered(position.take),
            Entries(sums.row, position[sums.column], position[sums.factor], sums.weight),
        )

    def _effects(self, position: np.ndarray) -> Effects:
        effects = self._order[self._is_effect[self._order]]
        own = self._own_atom[effects]
        rank = np.zeros(self._size + 1, dtype=int)
        rank[effects] = np.arange(len(effects))
        links = np.flatnonzero(self._owner >= 0)
        links = links[np.argsort(rank[self._owner[links]], kind="stable")]
        return Effects(
            coordinate=effects - 1,
            scale=position[np.where(own >= 0, self._factor[own], ONE)],
            link_start=np.searchsorted(rank[self._owner[links]], np.arange(len(effects) + 1)),
            link_scale=position[self._factor[links]],
            link_source=self._base[links] - 1,
        )
