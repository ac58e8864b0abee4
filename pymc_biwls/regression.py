"""A model as plain data: its predictors, priors and families.

The sampler moves one flat vector of *coordinates*. From them comes a longer vector of *values*:

    [coefficients, one for each coordinate | 1 | leaves | products]

A coefficient is its coordinate, or for an *effect* its coordinate times a scale. A *leaf* is a
small graph of the user's (`exp` of a log scale, a Cholesky factor) and a *product* is two earlier
values multiplied. A sparse `mixing` matrix turns values into *multipliers*, and each predictor is
a sum of columns of data, each times a multiplier.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from pytensor.graph.basic import Variable
from scipy.sparse import csr_array

from pymc_biwls.families.base import Family

MAX_DENSE_COEFFICIENTS = 8000
"""Each chain holds a few square matrices of this order, of 0.5 GB each at the limit."""

FEW_LINKS = 16
"""More to one effect come from a process, and not from a few correlated slopes."""


class Block(NamedTuple):
    """The coordinates of one variable."""

    name: str
    span: slice
    shape: tuple[int, ...]


class Piece(NamedTuple):
    """A graph of the user's, with the sampled and the given variables that it takes, by name."""

    output: Variable
    sampled: dict[str, Variable]
    given: dict[str, Variable]


class Predictor(NamedTuple):
    """Columns, as the user holds them, and the number of each one's multiplier."""

    dense: list[np.ndarray]
    sparse: csr_array
    dense_multipliers: np.ndarray
    sparse_multipliers: np.ndarray

    @property
    def multipliers(self) -> np.ndarray:
        return np.append(self.dense_multipliers, self.sparse_multipliers)

    def is_constant(self) -> bool:
        return not self.sparse.nnz and all(column.min() == column.max() for column in self.dense)


class Likelihood(NamedTuple):
    name: str
    family: Family
    predictors: list[Predictor]
    outcomes: Sequence[np.ndarray]
    origins: np.ndarray | None = None
    """Each row's observation, in order, where they are not one to one."""

    @property
    def rows(self) -> int:
        return self.predictors[0].sparse.shape[0]

    def take(self, rows: slice) -> Likelihood:
        predictors = [
            x._replace(dense=[column[rows] for column in x.dense], sparse=x.sparse[rows])
            for x in self.predictors
        ]
        return Likelihood(self.name, self.family, predictors, [y[rows] for y in self.outcomes])


class Priors(NamedTuple):
    mean: np.ndarray
    precision: np.ndarray
    """Of each coordinate's Normal; zero where it has another prior, or none."""
    other_terms: list[Piece]
    """Every other term of the log density that depends on the coordinates."""
    has_unknown_shape: bool
    """Whether some other term may have any shape at all, as a Potential or a mixture may."""
    is_improper: np.ndarray
    """A mask, like the rest: the coordinates under a Flat or a HalfFlat prior."""
    is_flat: np.ndarray
    is_odd: np.ndarray
    """A prior that is not known to be log-concave in the coordinate."""
    is_periodic: np.ndarray
    is_unread: np.ndarray
    """In a likelihood among the other terms, whose curvature only the head's metric takes in."""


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


class Entries(NamedTuple):
    """A sparse matrix, each of whose entries is a sum of `weight * values[factor]`."""

    row: np.ndarray
    column: np.ndarray
    factor: np.ndarray
    weight: np.ndarray

    def take(self, chosen: np.ndarray) -> Entries:
        return Entries(*(array[chosen] for array in self))

    def renumbered(self, number: Callable[[np.ndarray], np.ndarray]) -> Entries:
        return Entries(number(self.row), number(self.column), number(self.factor), self.weight)


def stacked(parts: Sequence[Entries]) -> Entries:
    nothing = [*np.zeros((3, 0), dtype=int), np.zeros(0)]
    return Entries(*map(np.concatenate, zip(nothing, *parts, strict=True)))


class Fields(NamedTuple):
    """Gaussian priors that tie effects together. The density still takes them from their graphs.

    With x for the coordinates followed by a 1, their gradient is `-(precision + sums'sums) x`.
    """

    hyperparameters: dict[str, list[str]]
    """Of each variable that is a field."""
    precision: Entries
    sums: Entries
    """Rows too long for a sparse factor, such as a soft sum-to-zero constraint."""
    is_dense: bool
    """Whether a large Cholesky factor, as of a Gaussian process, links many of the effects."""


@dataclass(frozen=True)
class Structure:
    """The coordinates, their priors, and how the values follow from them."""

    blocks: dict[str, Block]
    priors: Priors
    leaves: list[tuple[Piece, slice]]
    products: np.ndarray
    """Rows of (result, left, right) positions among the values."""
    effects: Effects
    head: np.ndarray
    """The coordinates that the metric treats densely: all but the effects and the local scales."""
    drivers: np.ndarray
    """The head coordinates on which leaves and products depend."""
    is_curved: np.ndarray
    """A mask of the drivers that do more than scale effects."""
    is_linear: bool
    """Whether every family is built in, with predictors that are linear but for scales."""
    fields: Fields | None
    local_scales: np.ndarray = field(default_factory=lambda: np.arange(0))
    """Drivers too many for the head, each of which the metric treats alone."""

    @property
    def size(self) -> int:
        """The number of coordinates, which is also the position of the 1 among the values."""
        return len(self.priors.mean)

    @property
    def has_scales(self) -> bool:
        """Whether some effects have a scale, or a field a hyperparameter, that varies."""
        has_hyperparameters = self.fields is not None and any(self.fields.hyperparameters.values())
        return has_hyperparameters or bool((self.effects.scale != self.size).any())

    @cached_property
    def head_with_terms(self) -> np.ndarray:
        """The head's coordinates in some term that is neither a likelihood nor a Normal prior."""
        return np.intersect1d(self.head, coordinates_in(self.blocks, self.priors.other_terms))

    def with_effects(self, new: np.ndarray) -> Structure:
        """With some more of the head as effects, whose scale is 1."""
        coordinate = np.append(self.effects.coordinate, new)
        order = np.argsort(variable_sizes(self.blocks)[coordinate], kind="stable")
        links = np.append(np.diff(self.effects.link_start), np.zeros_like(new))[order]
        effects = self.effects._replace(
            coordinate=coordinate[order],
            scale=np.append(self.effects.scale, np.full_like(new, self.size))[order],
            link_start=np.append(0, links.cumsum()),
        )
        return replace(self, effects=effects, head=np.setdiff1d(self.head, new))

    def mask(self, names: Iterable[str]) -> np.ndarray:
        """Of the coordinates of some variables."""
        mask = np.zeros(self.size, dtype=bool)
        for name in names:
            mask[self.blocks[name].span] = True
        return mask

    def label(self, coordinate: int) -> str:
        """A coordinate's name in the user's terms, such as `beta[2]`."""
        block = next(block for block in self.blocks.values() if coordinate < block.span.stop)
        index = np.unravel_index(coordinate - block.span.start, block.shape)
        return block.name + (f"[{', '.join(map(str, index))}]" if index else "")


class Regression(NamedTuple):
    structure: Structure
    likelihoods: list[Likelihood]
    mixing: csr_array


def variable_sizes(blocks: dict[str, Block]) -> np.ndarray:
    """For each coordinate, the size of its variable."""
    sizes = [block.span.stop - block.span.start for block in blocks.values()]
    return np.repeat(sizes, sizes)


def coordinates_in(blocks: dict[str, Block], pieces: Sequence[Piece]) -> np.ndarray:
    """Those on which any of `pieces` depends."""
    spans = [blocks[name].span for name in {name for piece in pieces for name in piece.sampled}]
    return np.sort(np.concatenate([np.arange(0), *(np.arange(x.start, x.stop) for x in spans)]))
