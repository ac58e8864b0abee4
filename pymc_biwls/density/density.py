"""The log density and its gradient in the coordinates."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pymc_biwls.density import stages
from pymc_biwls.density.columns import LINE
from pymc_biwls.density.layout import Layout, Part
from pymc_biwls.density.leaves import Leaves
from pymc_biwls.density.row_pass import bind_pass, room_for_weights
from pymc_biwls.density.runs import ONLY_BLOCK, add_product, add_transposed
from pymc_biwls.density.stages import Moves, on_either_side
from pymc_biwls.matrices import Matrix, Squared, block_diagonal, compact, finite
from pymc_biwls.native.routine import VALUE, WEIGHTS, Halt, bind, in_order, in_parallel
from pymc_biwls.native.vector_math import clear

_SHARD_WORK = 2_000_000  # half a millisecond, against a tenth of that to wake a thread
_MAX_SHARDS = 8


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
        self._tape = tape
        self._weights: list[np.ndarray] = []
        self._last_model: dict[bytes, WorkingModel] = {}
        self.multipliers, self._scores = multipliers, _ = np.zeros((2, layout.mixing.shape[0]))
        passes = []
        for part, span in zip(layout.parts, layout.spans, strict=True):
            routines, weights = self.bind_rows(
                part, multipliers[span], tape.log_f, self._scores[span]
            )
            passes += routines
            self._weights.append(weights)
        pieces = zip(layout.term_code, map(self.leaves.views, priors.other_terms), strict=True)
        other_terms = [code.bind_gradient(*views, tape.log_f) for code, views in pieces]
        mixing = layout.mixing_runs, ONLY_BLOCK
        scalings = (stages.scale_effects, stages.scale_effects_back) * bool(len(effects.coordinate))
        scaling = [bind(stage, effects, tape) for stage in scalings]
        self._to_multipliers = [
            *scaling[:1],
            bind(clear, multipliers),
            bind(add_product, *mixing, tape.values, multipliers),
        ]
        self.terms = in_order(
            [
                *self._to_multipliers,
                *passes,
                bind(add_transposed, *mixing, self._scores, tape.adjoint),
                *scaling[1:],
                bind(stages.normal_prior, priors.mean, priors.precision, tape),
                *other_terms,
            ]
        )
        self._whole = in_order([self.leaves.forward, self.terms, self.leaves.backward])
        self._other_terms = in_order([bind(stages.begin, tape), *other_terms])

    def __reduce__(self) -> tuple:
        """Without the routines, which hold addresses of this process."""
        return Density, (self.layout, self.leaves.given)

    def bind_rows(
        self, part: Part, multipliers: np.ndarray, log_f: np.ndarray, scores: np.ndarray
    ) -> tuple[list, np.ndarray]:
        """Routines that add a part to `log_f` and set its `scores`, and where they add weights.

        Tall data are cut into shards by their size alone, so threads never change a result.
        """
        design, weights = part.design, room_for_weights(part.family, part.design)
        count = min(max(design.work // _SHARD_WORK, 1), _MAX_SHARDS, design.blocks)
        sums = np.zeros((count, 1 + design.columns + LINE))
        edges = np.linspace(0, design.blocks, count + 1).astype(int)
        routines: list = [
            bind_pass(part.family, design, range(*ends), multipliers, row, weights)
            for ends, row in zip(pairwise(edges), sums, strict=True)
        ]
        if self._helpers and count > 1:
            routines = [in_parallel(routines, self._helpers, self.halt)]
        routines.append(bind(stages.add_shards, sums, log_f, scores))
        if part.light:
            routines.append(
                bind(stages.add_quadratic, part.light.quadratic, multipliers, log_f, scores)
            )
        return routines, weights

    def each(self, function: Callable, items: Sequence) -> Iterator:
        """Like `map`, on the helpers if there are any."""
        return (self._helpers.map if self._helpers and len(items) > 1 else map)(function, items)

    def with_parts(self, parts: list[Part]) -> Density:
        layout = self.layout._replace(parts=parts)
        return Density(layout, self.leaves.given, self._helpers, self.halt)

    def with_rows(self, rows: Sequence[np.ndarray | None]) -> Density:
        """The density in which some rows of each likelihood stand for all of them."""
        return self.with_parts(
            [
                part if x is None else part._replace(design=part.design.standing_for_all(x))
                for part, x in zip(self.layout.parts, rows, strict=True)
            ]
        )

    def is_within_reach(self) -> bool:
        """Whether the light rows' bounds hold at the point last evaluated."""
        return all(
            np.linalg.norm(x.bounds.root @ (self.multipliers[span] - x.quadratic.centre)) < 1
            for (*_, x), span in zip(self.layout.parts, self.layout.spans, strict=True)
            if x and x.bounds
        )

    def multipliers_at(self, coordinates: np.ndarray) -> np.ndarray:
        self._tape.coordinates[:] = coordinates
        for routine in (self.leaves.forward, *self._to_multipliers):
            routine(work=0)
        return self.multipliers.copy()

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
        return finite(self._tape.gradient)

    def other_secants(self, coordinates: np.ndarray, moves: Moves) -> np.ndarray:
        """(moves, read): the fall in that gradient across each move, over its length."""
        tape = self._tape
        sides = finite(on_either_side(self._other_terms, tape, tape.gradient, coordinates, moves))
        return (sides[1] - sides[0]) / (2 * moves.steps[:, None])

    def working_model(self, points: Sequence[np.ndarray] | np.ndarray) -> WorkingModel:
        """The last is kept if it took a pass over tall data, and no other step can change it."""
        if (key := np.asarray(points).tobytes()) in self._last_model:
            return self._last_model[key]
        for weights in self._weights:
            weights[:] = 0
        values, scores = np.zeros_like(self._tape.values), np.zeros_like(self._scores)
        for point in points:
            self.at(point, WEIGHTS)
            values += self._tape.values
            scores += self._scores
        sums = np.sum(points, axis=0), values, scores, self._gram(len(points))
        model = WorkingModel(*(total / len(points) for total in sums))
        if self.layout.is_tall and not self.leaves.given:
            self._last_model = {key: model}
        return model

    def _gram(self, points: int) -> Matrix:
        pairs, grams = zip(self.layout.parts, self._weights, strict=True), []
        if self.layout.is_wide:
            return Squared(block_diagonal([x.design.gram_root(y) for x, y in pairs]))
        for part, weights in pairs:
            grams.append(part.design.gram(weights, self.each))
            if part.light:
                grams[-1] = compact(grams[-1] + points * part.light.quadratic.gram)
        return block_diagonal(grams)


def usable(log_f: float, gradient: np.ndarray) -> float:
    return log_f if np.isfinite(log_f) and np.isfinite(gradient).all() else -np.inf
