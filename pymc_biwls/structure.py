"""A model as the sampler sees it.

The sampler moves one flat vector of *coordinates*. From them comes a longer vector of *values*:

    [coefficients, one for each coordinate | 1 | leaves | products]

A coefficient is its coordinate, or for an *effect* its coordinate times a scale. A *leaf* is a
small graph of the user's (`exp` of a log scale, a Cholesky factor) and a *product* is two earlier
values multiplied. A sparse `mixing` matrix turns values into the multipliers of the design's
columns, and the columns sum to the predictors of each likelihood.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from pymc_biwls.design import Design
from pymc_biwls.families.base import Family
from pymc_biwls.native.graph_routine import Graph

MAX_DENSE_COEFFICIENTS = 8000
"""Each chain holds a few square matrices of this order, of 0.5 GB each at the limit."""


class Block(NamedTuple):
    """The coordinates of one variable."""

    name: str
    span: slice
    shape: tuple[int, ...]


class Piece(NamedTuple):
    """A graph of the user's, with the names of the sampled and the given variables it takes."""

    graph: Graph
    sampled: list[str]
    given: list[str]


class Likelihood(NamedTuple):
    name: str
    family: Family
    design: Design


class Effects(NamedTuple):
    """The coordinates that the metric treats sparsely, in the order it conditions on them.

    The coefficient of effect i is `values[scale[i]] * coordinates[coordinate[i]]`, plus
    `values[link_scale[k]] * coordinates[link_source[k]]` for each k from `link_start[i]` up to
    `link_start[i + 1]`. Links point to earlier effects: they are a Cholesky factor's off-diagonal.
    """

    coordinate: np.ndarray
    scale: np.ndarray
    link_start: np.ndarray
    link_scale: np.ndarray
    link_source: np.ndarray


@dataclass(frozen=True)
class Structure:
    blocks: dict[str, Block]
    likelihoods: list[Likelihood]
    mixing: csr_array
    leaves: list[tuple[Piece, slice]]
    products: np.ndarray
    """Rows of (result, left, right) positions among the values."""
    prior_mean: np.ndarray
    prior_precision: np.ndarray
    """Of each coordinate's Normal prior; zero where it has another prior, or none."""
    other_terms: list[Piece]
    """Every other term of the log density that depends on the coordinates."""
    head: np.ndarray
    """The coordinates that the metric treats densely: all but the effects."""
    effects: Effects
    drivers: np.ndarray
    """The head coordinates on which leaves and products depend."""
    is_linear: bool
    """Whether every family is built in, with predictors that are linear but for scales."""
    standardised: frozenset[str]
    """The variables whose coordinates are not their values, but their priors' standard units."""
    is_improper: np.ndarray
    """A mask, like the next three: the coordinates under a Flat or a HalfFlat prior."""
    is_flat: np.ndarray
    has_odd_prior: np.ndarray
    """A prior that is not known to be log-concave in the coordinate."""
    is_periodic: np.ndarray
    """An angle, whose density repeats for ever."""
    has_unknown_terms: bool
    """Whether some other term may have any shape at all, as a Potential or a mixture may."""

    @property
    def size(self) -> int:
        """The number of coordinates, which is also the position of the 1 among the values."""
        return len(self.prior_mean)

    def coordinates_of(self, pieces: list[Piece]) -> np.ndarray:
        """A mask of the coordinates on which any of `pieces` depends."""
        mask = np.zeros(self.size, dtype=bool)
        for piece in pieces:
            for name in piece.sampled:
                mask[self.blocks[name].span] = True
        return mask

    def label(self, coordinate: int) -> str:
        """A coordinate's name in the user's terms, such as `beta[2]`."""
        block = next(block for block in self.blocks.values() if coordinate < block.span.stop)
        index = np.unravel_index(coordinate - block.span.start, block.shape)
        return block.name + (f"[{', '.join(map(str, index))}]" if index else "")

    @property
    def has_scales(self) -> bool:
        """Whether some effects have a scale that varies."""
        return bool((self.effects.scale != self.size).any())

    @property
    def has_valleys(self) -> bool:
        """Whether a single row may have several peaks."""
        return any(likelihood.family.has_valleys for likelihood in self.likelihoods)

    @property
    def work(self) -> int:
        """The cost of one evaluation, in units of one dense entry of a design."""
        rows = sum(likelihood.design.work for likelihood in self.likelihoods)
        return rows + len(self.head) ** 2 + 100 * len(self.effects.coordinate)
