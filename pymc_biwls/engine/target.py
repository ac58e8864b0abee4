"""The log density and its gradient, assembled from routines over one set of buffers."""

from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from itertools import pairwise

import numpy as np
import scipy.sparse as sp

from pymc_biwls.design import BLOCK, weight_pairs
from pymc_biwls.engine import stages, transport
from pymc_biwls.engine.metric import Conditionals, Metric
from pymc_biwls.engine.row_pass import VALUE, bind_pass
from pymc_biwls.engine.transition import Point
from pymc_biwls.native.routine import Callback, Halt, Routine, bind, in_order, in_parallel
from pymc_biwls.structure import Piece, Structure

_SHARD_WORK = 2_000_000  # half a millisecond, against a tenth of that to wake a thread
_MAX_SHARDS = 8
_CACHE_LINE = 8


class Target:
    """The posterior of one chain, given the variables that other steps sample.

    Every evaluation leaves its results in `point`, `values`, `scores` (of the design's columns)
    and `coordinate_gradient`, and with `WEIGHTS` adds the rows' weights to `weights`.
    """

    def __init__(
        self,
        structure: Structure,
        given: Mapping[str, np.ndarray],
        helpers: Executor | None = None,
        halt: Halt | None = None,
    ) -> None:
        self.structure, self.work = structure, structure.work
        self._helpers, self.halt = helpers, halt or Halt()
        columns, values = structure.mixing.shape
        self.point = point = Point.zeros(structure.size)
        self.wanted = np.array([VALUE])
        self.values, self._adjoint = np.zeros(values), np.zeros(values)
        self._multipliers, self.scores = np.zeros(columns), np.zeros(columns)
        self.coordinate_gradient = np.zeros(structure.size)
        self._given = {
            name: np.array(value, dtype=_held_as(value)) for name, value in given.items()
        }
        self._is_inverse = np.zeros(1, dtype=bool)

        self.to_values = in_order(
            [
                bind(
                    stages.begin,
                    point.coordinates,
                    self.values,
                    self._adjoint,
                    self.scores,
                    point.log_f,
                ),
                *(
                    leaf.graph.bind_value(self._arguments(leaf), self.values[span])
                    for leaf, span in structure.leaves
                ),
                *self._for_products(stages.multiply, self.values),
            ]
        )
        self.other_terms = in_order(
            [
                term.graph.bind_gradient(
                    self._arguments(term), point.log_f[:1], self._gradients(term)
                )
                for term in structure.other_terms
            ]
        )
        prior = structure.prior_mean, structure.prior_precision
        self._from_values = in_order(
            [
                _bind_product(structure.mixing, self.values, self._multipliers),
                *self._bind_passes(helpers),
                _bind_product(structure.mixing.T.tocsr(), self.scores, self._adjoint),
                bind(
                    stages.normal_prior,
                    *prior,
                    point.coordinates,
                    point.log_f,
                    self.coordinate_gradient,
                ),
                self.other_terms,
            ]
        )
        self._leaves_back = in_order(
            [
                *self._for_products(stages.multiply_back, self.values, self._adjoint),
                *(
                    leaf.graph.bind_pullback(
                        self._arguments(leaf), self._adjoint[span], self._gradients(leaf)
                    )
                    for leaf, span in structure.leaves
                    if leaf.sampled
                ),
            ]
        )
        head = len(structure.head)
        has_effects = head < structure.size
        neutral = Conditionals.neutral(structure) if has_effects else None
        self.use(Metric(np.zeros(head), np.eye(head), neutral))

    def with_structure(self, structure: Structure) -> "Target":
        """Another target, with buffers of its own, for the same chain."""
        return Target(structure, self._given, self._helpers, self.halt)

    def _bind_passes(self, helpers: Executor | None) -> list[Routine | Callback]:
        """Tall data are cut into shards by their size alone, so threads never change a result."""
        self.weights: list[np.ndarray] = []
        passes: list[Routine | Callback] = []
        first = 0
        for likelihood in self.structure.likelihoods:
            design = likelihood.design
            span = slice(first, first := first + design.columns)
            blocks, pairs = len(design.dense), len(weight_pairs(len(design.is_shared)))
            self.weights.append(weights := np.zeros((blocks, pairs, BLOCK)))
            count = int(np.clip(design.work // _SHARD_WORK, 1, min(_MAX_SHARDS, blocks)))
            sums = np.zeros((count, 1 + design.columns + _CACHE_LINE))
            edges = np.linspace(0, blocks, count + 1).astype(int)
            shards = [
                bind_pass(
                    likelihood, range(*ends), self.wanted, self._multipliers[span], row, weights
                )
                for ends, row in zip(pairwise(edges), sums, strict=True)
            ]
            passes += [in_parallel(shards, helpers, self.halt)] if helpers and count > 1 else shards
            passes.append(bind(stages.add_shards, sums, self.point.log_f, self.scores[span]))
        return passes

    def _for_products(self, stage: Callable, *arrays: np.ndarray) -> list[Routine]:
        products = self.structure.products
        return [bind(stage, products, *arrays)] if len(products) else []

    def _arguments(self, piece: Piece) -> list[np.ndarray]:
        blocks = (self.structure.blocks[name] for name in piece.sampled)
        sampled = [self.point.coordinates[block.span].reshape(block.shape) for block in blocks]
        return [*sampled, *(self._given[name] for name in piece.given)]

    def _gradients(self, piece: Piece) -> list[np.ndarray]:
        return [self.coordinate_gradient[self.structure.blocks[x].span] for x in piece.sampled]

    def give(self, given: Mapping[str, np.ndarray]) -> None:
        """Condition on new values of the variables that other steps sample."""
        for name, value in given.items():
            self._given[name][...] = value

    def use(self, metric: Metric) -> None:
        """Whiten with `metric` from now on; `density` is then the routine from u to everything."""
        self.metric, point, head = metric, self.point, self.structure.head
        gradients = self._adjoint, self.coordinate_gradient, point.gradient
        there, back = [], []
        if (conditionals := metric.conditionals) is not None:
            coupling = conditionals.coupling
            shared = [*self.structure.effects, conditionals.held, conditionals.head_coupling]
            shared += [
                coupling.indptr.astype(np.uint64),
                (coupling.indices + len(head)).astype(np.uint32),
            ]
            shared += [
                coupling.data.copy(),
                np.zeros((coupling.shape[0], 2)),
                np.zeros(len(point.u)),
            ]
            leading = self._is_inverse, head, conditionals.head_centre
            state = point.coordinates, self.values
            there = [
                bind(transport.colour_effects, *leading, *shared, point.u, *state, point.log_f)
            ]
            back = [bind(transport.colour_effects_back, head, *shared, *state, *gradients)]
        head_back = bind(transport.colour_head_back, head, metric.root, *gradients)
        self._from_head = in_order(
            [self.to_values, *there, self._from_values, *back, self._leaves_back, head_back]
        )
        self._to_effects = [self.to_values, *there] if there else []
        colour = bind(
            transport.colour_head, head, metric.offset, metric.root, point.u, point.coordinates
        )
        self.density = in_order([colour, self._from_head])

    def at_whitened(self, u: np.ndarray, wanted: int = VALUE) -> float:
        """Evaluate at u, and return the log density of u."""
        self.point.u[:], self.wanted[0] = u, wanted
        self.density(self.work)
        return self._total()

    def at(self, coordinates: np.ndarray, wanted: int = VALUE) -> float:
        """Evaluate at given coordinates, and return the log density of their u.

        The head's part of `point.u` is left as it was: `whiten_head` completes it.
        """
        self.point.coordinates[:], self.wanted[0], self._is_inverse[0] = coordinates, wanted, True
        self._from_head(self.work)
        self._is_inverse[0] = False
        return self._total()

    def whiten_head(self) -> None:
        head = self.structure.head
        self.point.u[: len(head)] = self.metric.whiten(self.point.coordinates[head])

    def whiten(self, coordinates: np.ndarray) -> tuple[np.ndarray, float]:
        """A point's u, and the whole log Jacobian from u to the point, without a pass over rows."""
        self.point.coordinates[:], self.point.log_f[1], self._is_inverse[0] = coordinates, 0, True
        for routine in self._to_effects:
            routine(work=0)
        self._is_inverse[0] = False
        self.whiten_head()
        return self.point.u.copy(), self.point.log_f[1] + self.metric.log_determinant

    def _total(self) -> float:
        self.halt.check()
        total = sum(self.point.log_f.tolist())
        return total if np.isfinite(total) and np.isfinite(self.point.gradient).all() else -np.inf


def _held_as(value: np.ndarray) -> np.dtype:
    dtype = np.asarray(value).dtype
    return np.dtype(float) if dtype.kind == "f" else dtype


def _bind_product(matrix: sp.csr_array, x: np.ndarray, result: np.ndarray) -> Routine:
    indices = matrix.indptr.astype(np.uint64), matrix.indices.astype(np.uint32)
    # A copy, because SciPy reorders a matrix's entries in place when it sees fit
    return bind(stages.sparse_product, *indices, matrix.data.copy(), x, result)
