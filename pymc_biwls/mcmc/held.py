"""The default walk: held weights, and a plan of sub-steps for each transition."""

import math
from typing import NamedTuple

import numpy as np

from pymc_biwls.density.layout import Layout
from pymc_biwls.geometry.fitted_rows import Guide
from pymc_biwls.geometry.metric import Metric
from pymc_biwls.geometry.whitening import Whitened
from pymc_biwls.mcmc.batch import Batch
from pymc_biwls.mcmc.leaps import Leaps
from pymc_biwls.mcmc.row_test import RowTest
from pymc_biwls.mcmc.transition import Plan, run_transitions

MAX_SUBSTEPS = 500
_RETRIES = 4  # each twice as fine, which gets in and out of places 256 times as curved
_STRETCH = 0.25  # by which a path's length varies, so that no direction comes full circle
_PAST_A_QUARTER = 1.05  # turns a little too far, which offsets the correlation of rejections
_FAR_SHARE, _FURTHEST = 0.3, 16  # that share over k run k times as far or more, for 70% more work


class Scheme(NamedTuple):
    """How a draw is cut up. The default is Gamerman's step with held weights."""

    fineness: float = 1.0
    """Sub-steps to a quarter turn."""
    turns: float = 1.0
    """The mean length of a path, in quarter turns."""
    repeats: int = 1
    """Transitions to a draw."""
    guide: Guide | None = None
    is_walled: bool = False
    """Whether paths end at a hard constraint, where finer ones would fail too."""
    has_far_paths: bool = False
    """Whether some paths run many times as far, into and out of tails that no metric follows."""
    leaps: Leaps = Leaps()

    @property
    def stride(self) -> int:
        """Sub-steps to a full pass."""
        return min(self.guide.stride, math.ceil(self.substeps)) if self.guide else 1

    def work(self, layout: Layout) -> float:
        """The cost of a transition, in the units of `Layout.work`."""
        guided = self.guide.density.work if self.guide else 0
        return self.substeps * (layout.work / self.stride + guided) + layout.test_work

    @property
    def substeps(self) -> float:
        return min(max(self.fineness * self.turns, 1.0), MAX_SUBSTEPS)

    def plan(self, noise: np.ndarray, uniforms: np.ndarray) -> Plan:
        """From rows of Normal numbers and of four uniforms."""
        rounding, stretching, accepting, reaching = uniforms.T
        turns, sway = min(self.turns, MAX_SUBSTEPS / self.fineness), 2 * stretching - 1
        # A long path may end anywhere after a quarter turn, as one of NUTS's does.
        stretch = 1 + max(_STRETCH, 1 - 1 / turns) * sway
        passes = self.substeps / self.stride * stretch / (1 + _STRETCH * sway)
        substeps = np.floor(np.maximum(passes, 1) + rounding) * self.stride
        length = np.where(substeps > 1, _PAST_A_QUARTER * stretch * turns, min(turns, 1.0))
        angle, retries = math.pi / 2 * length / substeps, 0 if self.is_walled else _RETRIES
        if self.has_far_paths:
            furthest = min(_FURTHEST, max(MAX_SUBSTEPS // self.substeps, 1))
            substeps *= np.clip(_FAR_SHARE // reaching, 1, furthest)
        cuts = angle, substeps.astype(int)
        return Plan(noise, *cuts, np.log(accepting), np.full(len(noise), retries))


class HeldWalk:
    def __init__(self, whitened: Whitened, start: np.ndarray, rng: np.random.Generator) -> None:
        self.whitened, self.scheme, self.state = whitened, Scheme(), whitened.through(start)
        # Separate streams, so that the draws do not depend on how they are batched
        self._streams = rng.spawn(3)
        density = whitened.density
        self._test = RowTest(density, self._streams[2]) if density.layout.test_work else None
        self._guide: Whitened | None = None

    @property
    def coordinates(self) -> np.ndarray:
        return self.state.coordinates.copy()

    @property
    def work(self) -> float:
        """The cost of a draw, in the units of `Layout.work`."""
        return self.scheme.repeats * self.scheme.work(self.whitened.density.layout)

    def move_to(self, coordinates: np.ndarray) -> float:
        """Put the walk at `coordinates`, and return the log density there."""
        self.state = self.whitened.through(coordinates)
        return self.state.height

    def use(self, metric: Metric, scheme: Scheme) -> None:
        is_new = metric is not self.whitened.metric
        if is_new:
            self.whitened = Whitened(self.whitened.density, metric)
            self.move_to(self.coordinates)
        if is_new or scheme.guide is not self.scheme.guide:
            self._guide = Whitened(scheme.guide.density, metric) if scheme.guide else None
        self.scheme = scheme

    def advance(self, draws: int) -> Batch:
        (normal, uniform, spare), count = self._streams, draws * self.scheme.repeats
        noise = normal.standard_normal((count, len(self.state.u)))
        plan = self.scheme.plan(noise, 1 - uniform.random((count, 4)))
        if len((leaps := self.scheme.leaps).places):  # never beside a test of rows
            plan = plan._replace(leaps=leaps, offers=leaps.offers(spare, count))
        stride = self.scheme.stride
        guide = (self._guide, stride) if self._guide and stride > 1 else None
        return run_transitions(
            self.whitened, self.state, plan, self.scheme.repeats, self._test, guide
        )
