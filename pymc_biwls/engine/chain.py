"""One chain with held weights: its state, its plan of sub-steps, and its draws."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from pymc_biwls.engine.batch import Batch, joined
from pymc_biwls.engine.metric import Metric
from pymc_biwls.engine.target import Target
from pymc_biwls.engine.transition import Point, Transitions

_NOISE_ROOM = 2**17  # numbers drawn ahead
MAX_SUBSTEPS = 500
MAX_REPEATS = 4


class Scheme(NamedTuple):
    """How a draw is cut up. The default is Gamerman's step with held weights."""

    fineness: float = 1.0
    """Sub-steps to a quarter turn."""
    turns: float = 1.0
    """The mean length of a path, in quarter turns."""
    repeats: int = 1
    """Transitions to a draw."""

    @property
    def substeps(self) -> float:
        return min(max(self.fineness * self.turns, 1.0), MAX_SUBSTEPS)

    def plan(self, uniforms: np.ndarray) -> np.ndarray:
        """Rows of (angle, sub-steps, log of a uniform), from rows of four uniforms."""
        rounding, stretching, refining, accepting = uniforms.T
        # Now and then a much finer path, which gets in and out of places where the usual sticks
        rate = 0.02 if self.fineness < 1.5 else 0.06
        refinement = 2.0 ** np.minimum(np.floor(np.log(refining) / math.log(rate)), 3)
        spread = min(0.5, 0.15 + 0.5 * abs(self.turns - 1))
        stretch = 1 + spread * (2 * stretching - 1)
        mean_substeps = self.substeps * (stretch if self.substeps > 3 else 1)
        substeps = np.floor(mean_substeps + rounding) * refinement
        turns = min(self.turns, MAX_SUBSTEPS / self.fineness)
        length = np.where(substeps > 1, 1.05 * stretch * turns, min(turns, 1.0))
        angle = (math.pi / 2) * length / substeps
        return np.column_stack([angle, substeps, np.log(accepting)])


class Chain:
    def __init__(self, target: Target, rng: np.random.Generator) -> None:
        self.target, self.scheme = target, Scheme()
        # Two streams, so that the draws do not depend on how they are batched
        self.streams = rng.spawn(2)
        structure = target.structure
        self.state = Point.zeros(structure.size)
        self._capacity = min(max(_NOISE_ROOM // structure.size, MAX_REPEATS), 1024)
        self._transitions = Transitions(
            self.state,
            target.point,
            target.wanted,
            target.halt,
            len(structure.head),
            self._capacity,
        )

    @property
    def coordinates(self) -> np.ndarray:
        return self.state.coordinates

    @property
    def work(self) -> float:
        """The cost of a draw, in the units of `Structure.work`."""
        return self.scheme.substeps * self.scheme.repeats * self.target.work

    @property
    def memory(self) -> Any:
        """All that the next draw depends on."""
        return self.target.metric, self.scheme, self.streams, self.state

    @memory.setter
    def memory(self, memory: Any) -> None:
        metric, self.scheme, self.streams, state = memory
        self.target.use(metric)
        self._hold(state)

    def _hold(self, point: Point) -> None:
        for kept, found in zip(self.state, point, strict=True):
            kept[:] = found

    def move_to(self, coordinates: np.ndarray) -> float:
        """Put the chain at `coordinates`, and return the log density there."""
        height = self.target.at(coordinates)
        self.target.whiten_head()
        self._hold(self.target.point)
        return height

    def use(self, metric: Metric) -> None:
        self.target.use(metric)
        self.move_to(self.coordinates)

    def advance(self, draws: int) -> Batch:
        return joined(list(self._batches(draws)))

    def _batches(self, draws: int) -> Iterator[Batch]:
        run, repeats = self._transitions, self.scheme.repeats
        normal_stream, uniform_stream = self.streams
        while draws:
            count = min(draws, self._capacity // repeats)
            normal_stream.standard_normal(out=run.noise[: count * repeats])
            uniforms = 1 - uniform_stream.random((count * repeats, 4))
            run.plan[: count * repeats] = self.scheme.plan(uniforms)
            run(self.target.density, count, repeats, count * self.work)
            results = run.coordinates, run.statistics, run.head_gradients
            yield Batch(*(result[:count].copy() for result in results))
            draws -= count
