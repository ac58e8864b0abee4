"""The log density and its gradient in the coordinates."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pymc_biwls.density import stages
from pymc_biwls.density.design import BLOCK, weight_pairs
from pymc_biwls.density.layout import Layout
from pymc_biwls.density.leaves import Leaves
from pymc_biwls.density.row_pass import bind_pass
from pymc_biwls.matrices import Matrix, block_diagonal
from pymc_biwls.native.routine import VALUE, WEIGHTS, Halt, InParallel, bind, in_order

_SHARD_WORK = 2_000_000  # half a millisecond, against a tenth of that to wake a thread
_MAX_SHARDS = 8
_CACHE_LINE = 8


class WorkingModel(NamedTuple):
    """The likelihood as a quadratic in the values, averaged over some points."""

    coordinates: np.ndarray
    values: np.ndarray
    scores: np.ndarray
    gram: Matrix
    """Both over the design's columns."""


class Density:
    """The posterior for one thread, given the variables that other steps sample.

    Its methods return arrays of their own. For compiled code, `terms` is the routine that adds the
    likelihoods and priors to the tape, between the leaves' `forward` and `backward`.
    """

    def __init__(
        self,
        layout: Layout,
        given: Mapping[str, np.ndarray],
        helpers: Executor | None = None,
        halt: Halt | None = None,
    ) -> None:
        self.layout, self.structure, self.work = layout, layout.structure, layout.work
        self._helpers, self.halt, self.leaves = helpers, halt or Halt(), Leaves(layout, given)
        tape, priors, effects = self.leaves.tape, self.structure.priors, self.leaves.effects
        self._tape, self._weights = tape, list[np.ndarray]()
        multipliers, self._scores = np.zeros((2, layout.mixing.shape[0]))
        pieces = zip(layout.term_code, map(self.leaves.views, priors.other_terms), strict=True)
        other_terms = [code.bind_gradient(*views, tape.log_f) for code, views in pieces]
        there, back, precision = layout.operators
        self.terms = in_order(
            [
                bind(stages.scale_effects, effects, tape),
                bind(stages.sparse_product, there, tape.values, multipliers),
                *self._bind_passes(multipliers),
                bind(stages.sparse_product, back, self._scores, tape.adjoint),
                bind(stages.scale_effects_back, effects, tape),
                bind(stages.normal_prior, priors.mean, precision, tape),
                *other_terms,
            ]
        )
        self._whole = in_order([self.leaves.forward, self.terms, self.leaves.backward])
        self._other_terms = in_order([bind(stages.begin, tape), *other_terms])

    def __reduce__(self) -> tuple:
        """Without the routines, which hold addresses of this process."""
        return Density, (self.layout, self.leaves.given)

    def _bind_passes(self, multipliers: np.ndarray) -> list:
        """Tall data are cut into shards by their size alone, so threads never change a result."""
        passes, first = [], 0
        for _, family, design, _ in self.layout.parts:
            span = slice(first, first := first + design.columns)
            blocks, pairs = len(design.dense), len(weight_pairs(len(design.is_shared)))
            self._weights.append(weights := np.zeros((blocks, pairs, BLOCK)))
            count = int(np.clip(design.work // _SHARD_WORK, 1, min(_MAX_SHARDS, blocks)))
            sums = np.zeros((count, 1 + design.columns + _CACHE_LINE))
            edges = np.linspace(0, blocks, count + 1).astype(int)
            shards: list = [
                bind_pass(family, design, range(*ends), multipliers[span], row, weights)
                for ends, row in zip(pairwise(edges), sums, strict=True)
            ]
            if self._helpers and count > 1:
                shards = [InParallel(shards, self._helpers, self.halt)]
            passes += [*shards, bind(stages.add_shards, sums, self._tape.log_f, self._scores[span])]
        return passes

    def with_rows(self, rows: Sequence[np.ndarray | None]) -> "Density":
        """The density in which some rows of each likelihood stand for all of them."""
        parts = [
            part if chosen is None else part._replace(design=part.design.take(chosen))
            for part, chosen in zip(self.layout.parts, rows, strict=True)
        ]
        layout = self.layout._replace(parts=parts)
        return Density(layout, self.leaves.given, self._helpers, self.halt)

    def at(self, coordinates: np.ndarray, order: int = VALUE) -> tuple[float, np.ndarray]:
        """log f, up to a constant, and its gradient."""
        self._tape.coordinates[:] = coordinates
        self._whole(order, self.work)
        self.halt.check()
        return self._tape.log_f.item(), self._tape.gradient.copy()

    def height(self, coordinates: np.ndarray) -> float:
        """log f, or minus infinity where a chain could not stand."""
        return usable(*self.at(coordinates))

    def other_gradient(self, coordinates: np.ndarray) -> np.ndarray:
        """Of the terms that are neither likelihoods nor the Normal prior."""
        self._tape.coordinates[:] = coordinates
        self._other_terms(work=0)
        return np.nan_to_num(self._tape.gradient, posinf=0, neginf=0)

    def working_model(self, points: Sequence[np.ndarray] | np.ndarray) -> WorkingModel:
        for weights in self._weights:
            weights[:] = 0
        values, scores = np.zeros_like(self._tape.values), np.zeros_like(self._scores)
        for point in points:
            self.at(point, WEIGHTS)
            values += self._tape.values
            scores += self._scores
        grams = [x.design.gram(w) for x, w in zip(self.layout.parts, self._weights, strict=True)]
        sums = np.sum(points, axis=0), values, scores, block_diagonal(grams)
        return WorkingModel(*(total / len(points) for total in sums))


def usable(log_f: float, gradient: np.ndarray) -> float:
    return log_f if np.isfinite(log_f) and np.isfinite(gradient).all() else -np.inf
