"""Fit the metric and choose the sub-steps, in windows, for as long as the posterior needs.

Every choice rests on counts and acceptance, never on the clock, so a seed repeats.
"""

from typing import NamedTuple

import numpy as np

from pymc_biwls.density.layout import Layout
from pymc_biwls.geometry.curvature import Curvature
from pymc_biwls.geometry.fitted_rows import fit_guide
from pymc_biwls.geometry.fitting import fit_metric
from pymc_biwls.geometry.metric import Metric
from pymc_biwls.geometry.rates import with_following
from pymc_biwls.geometry.skew import refitted_warp
from pymc_biwls.geometry.whitening import Whitened
from pymc_biwls.geometry.wide_fitting import fit_wide
from pymc_biwls.mcmc import closing
from pymc_biwls.mcmc.batch import Batch, joined, largest_noise
from pymc_biwls.mcmc.held import MAX_SUBSTEPS, Scheme
from pymc_biwls.mcmc.leaps import Leaps

# Length. An easy posterior needs a rough fit only, and a hard one repays a long warm-up.
_FIRST_WINDOW, _FIRST_CHEAP_WINDOW = 24, 48  # draws
_LONGEST_WINDOW, _LONGEST_CLOSING, _CLOSING_FOR_SCALES = 384, 96, 144
_FIRST_BATCHES = 3  # after each of which the fineness is set
_PACE = 2, 4  # a window's length over the last one's, and its batches
# Where draws cost less than the Python between them, an easy posterior gets fewer, longer steps.
_HASTY_BELOW, _HASTY_PACE = 5.0, (4, 2)
_DRAWS_PER_SUBSTEP, _DRAWS_FOR_SCALES, _USUAL_MOST = 25, 100, 360
_DRAWS_PER_COORDINATE = 8  # from which they tell the metric, and new weights would add nothing
_HEAD_FOR_A_PASS = 8  # coordinates, for each of which new weights cost about one more pass
_DRAWS_FOR_WARP = 90  # which leave two beyond the furthest quantile that it is fitted to
_POINTS_FOR_WEIGHTS, _POINTS_FOR_GUIDE = 16, 24

# Fineness. Rejections gather in the tails, so few are wanted while a sub-step or two avoid them.
# Against a steep side they fall slowly, and finer paths would cost more than they gain.
_FINENESSES, _REJECTIONS = np.log([2.8, 8, 32]), (0.035, 0.1, 0.15)
_CHEAP_REJECTION = 0.025
_CHANGES = 0.4, 2.5  # from batch to batch, as so few draws justify no more
_STEEP, _CHANGES_IF_STEEP = 8, (0.8, 1.3)  # a run of rejections is then a passing visit to a side
_SUBSTEPS_FOR_LEAPS = 6  # from which their two passes add little to a transition
_MOST_FINENESS, _MOST_TURNS = 20 * MAX_SUBSTEPS, 8

# A hard constraint shows as failures that fine sub-steps do not cure, and shorter paths do.
_WALL_FINENESS, _WALL_FAILURES = 6, 0.1
_BEST_FAILURES = 0.35  # at which paths go furthest, counting those that are lost
_TURNS_AT_A_WALL = 1e-3, 2


class Adaptation(NamedTuple):
    """The state of a warm-up, which asks for `wanted` more draws under `metric` and `scheme`."""

    metric: Metric
    scheme: Scheme = Scheme()
    window: int = _FIRST_WINDOW
    """Its length, which is zero once the warm-up is over."""
    parts: int = _FIRST_BATCHES
    is_closing: bool = False
    done: int = 0
    batches: tuple[Batch, ...] = ()
    """This window's so far, with their sums of rejection rates and of inverse squared fineness."""
    rejections: float = 0.0
    exposure: float = 0.0
    earlier: tuple[np.ndarray, ...] = ()
    """The last window's heads and gradients, which help to see a scale's long tail."""
    shorter: tuple[Scheme, Batch] | None = None
    """The last closing window, if this one tries paths of twice its length."""
    laggard: int | None = None
    """At the end, a coordinate that still hardly moves."""

    @property
    def wanted(self) -> int:
        return self.window // self.parts


class WarmUp(NamedTuple):
    curvature: Curvature
    target_accept: float | None = None
    at_least: int = 0

    def begin(self, metric: Metric) -> Adaptation:
        is_cheap = closing.is_cheap(self._layout)
        return Adaptation(metric, window=_FIRST_CHEAP_WINDOW if is_cheap else _FIRST_WINDOW)

    def update(self, state: Adaptation, batch: Batch) -> Adaptation:
        state = self._tuned(state, batch)
        if len(state.batches) < state.parts:
            return state
        draws = joined(state.batches)
        state = state._replace(done=state.done + draws.draws, batches=(), rejections=0, exposure=0)
        if state.is_closing:
            return self._closed(state, draws)
        is_stalled = closing.is_stalled(self._layout, draws)
        state = self._with_next_window(self._refitted(*self._rewarped(state, draws)), is_stalled)
        if state.window:
            return self._with_guide(state, draws)
        return state._replace(scheme=closing.with_spare_repeats(self._layout, state.scheme, draws))

    @property
    def _layout(self) -> Layout:
        return self.curvature.density.layout

    def _closed(self, state: Adaptation, draws: Batch) -> Adaptation:
        """Where no metric fits, first double the paths for as long as they run on, as NUTS does."""
        scheme = state.scheme
        if state.shorter and not closing.ran_further(state.shorter[1], draws):
            scheme, draws = state.shorter
        elif not state.scheme.is_walled and closing.may_run_further(scheme, draws):
            doubled = scheme._replace(turns=2 * scheme.turns)
            return state._replace(scheme=doubled, shorter=(scheme, draws))
        scheme = closing.with_repeats(self._layout, state.metric, scheme, draws)
        scheme = closing.with_spare_repeats(self._layout, scheme, draws)
        scheme = closing.with_far_paths(self._layout, scheme)
        laggard = closing.laggard(self._layout, state.metric, scheme, draws)
        return state._replace(scheme=scheme, window=0, laggard=laggard)

    def _with_guide(self, state: Adaptation, draws: Batch) -> Adaptation:
        density = self.curvature.density
        if density.layout.test_work or density.leaves.given:
            return state
        points = draws.coordinates[:: -max(1, draws.draws // _POINTS_FOR_GUIDE)]
        guide = fit_guide(density, state.metric, points, state.scheme.substeps / state.scheme.turns)
        return state._replace(scheme=state.scheme._replace(guide=guide))

    def _tuned(self, state: Adaptation, batch: Batch) -> Adaptation:
        """Rejections fall as the square of the fineness: estimate the constant, and solve."""
        fineness, turns, *_ = state.scheme
        rejected = 1 - batch.path_accept.mean()
        failed = batch.statistic("numerical_failures").mean()
        is_walled = state.scheme.is_walled or (
            fineness >= _WALL_FINENESS and failed >= _WALL_FAILURES
        )
        if is_walled:
            turns = _clipped(turns * np.exp(2 * (_BEST_FAILURES - failed)), *_TURNS_AT_A_WALL)
            rejected -= failed
        rejections, exposure = state.rejections + max(rejected, 0), state.exposure + fineness**-2
        is_cheap = closing.is_cheap(self._layout)
        rates = _CHEAP_REJECTION if is_cheap else _REJECTIONS[0], *_REJECTIONS[1:]
        accept = self.target_accept or 1 - np.interp(np.log(fineness), _FINENESSES, rates)
        change = np.sqrt(rejections / exposure / (1 - accept)) / fineness
        is_steep = fineness > _STEEP and state.window > 2 * _FIRST_WINDOW
        fineness *= _clipped(change, *(_CHANGES_IF_STEEP if is_steep else _CHANGES))
        return state._replace(
            scheme=state.scheme._replace(
                fineness=_clipped(fineness, 1, _MOST_FINENESS), turns=turns, is_walled=is_walled
            ),
            batches=(*state.batches, batch),
            rejections=rejections,
            exposure=exposure,
        )

    def _rewarped(self, state: Adaptation, draws: Batch) -> tuple[Adaptation, Batch]:
        """With a new warp where the draws roam beyond the metric, and their gradients under it."""
        old, structure = state.metric, self.curvature.structure
        if draws.draws < _DRAWS_FOR_WARP or state.scheme.is_walled:
            return state, draws
        spread = old.warp.undone(draws.coordinates)[:, structure.head].std(axis=0)
        roaming = structure.head[spread > closing.ROAMING * old.sds]
        warp = refitted_warp(structure, old.warp, draws.coordinates, roaming)
        if warp is old.warp:
            return state, draws
        whitened = Whitened(self.curvature.density, old._replace(warp=warp))
        gradients = np.array([whitened.through(x).gradient for x in draws.coordinates])
        draws = draws._replace(head_gradients=gradients[:, : draws.head_gradients.shape[1]])
        return state._replace(metric=whitened.metric, earlier=()), draws

    def _refitted(self, state: Adaptation, draws: Batch) -> Adaptation:
        old, structure = state.metric, self.curvature.structure
        straightened = old.warp.undone(draws.coordinates)
        head, local = (straightened[:, x] for x in (structure.head, structure.local_scales))
        by_head, by_local = np.hsplit(draws.head_gradients, [head.shape[1]])
        own = np.array([head, old.root.solve(by_head.T, transposed=True).T])
        head, gradients = np.concatenate([*state.earlier, own], axis=1)
        points = draws.coordinates[:: -max(2, draws.draws // _POINTS_FOR_WEIGHTS)]
        is_told = old.conditionals is None and len(head) >= _DRAWS_PER_COORDINATE * structure.size
        is_dear = len(structure.head) > _HEAD_FOR_A_PASS * draws.statistic("substeps").sum()
        metric = old if is_told or is_dear else fit_metric(self.curvature, points).in_place_of(old)
        is_first = state.done == state.window  # its spread is partly the drift from the start
        if not is_first and (wide := fit_wide(self.curvature, old, draws.coordinates)):
            metric = metric._replace(conditionals=wide)
        elif self._layout.is_wide:  # whose mode may lie where the scales are too small to matter
            metric = with_following(self.curvature, metric, points)
        if state.scheme.is_walled:
            metric = old.matched(head)._replace(conditionals=metric.conditionals)
        else:
            metric = metric.corrected(head, gradients)
        metric = metric._replace(local=old.local.corrected(local, by_local))
        if is_first:
            return state._replace(metric=metric)
        if state.scheme.fineness > _STEEP and not structure.has_scales:
            metric = metric.widened(head)
        # A quarter turn decorrelates a coordinate only if the metric has its sd.
        excess = (head.std(axis=0) / metric.sds).max(initial=1) - largest_noise(head)
        turns = min(max(excess, 1), state.scheme.turns if state.scheme.is_walled else _MOST_TURNS)
        scheme = state.scheme._replace(turns=float(turns))
        may_leap = scheme.substeps >= _SUBSTEPS_FOR_LEAPS and not self._layout.test_work
        leaps = scheme.leaps.refitted(metric.whiten(head)) if may_leap else Leaps()
        scheme = scheme._replace(leaps=leaps)
        return state._replace(metric=metric, scheme=scheme, earlier=(own,))

    def _with_next_window(self, state: Adaptation, is_stalled: bool) -> Adaptation:
        is_loose = closing.has_loose_scales(self._layout, state.metric)
        needed = _DRAWS_PER_SUBSTEP * (state.scheme.substeps - 0.5)
        needed = min(needed + _DRAWS_FOR_SCALES * is_loose, _USUAL_MOST)
        is_hard = _is_hard(state.scheme)
        is_short = is_hard or is_stalled or state.done < max(needed, self.at_least / 2)
        is_hasty = closing.is_cheap(self._layout) and state.scheme.fineness < _HASTY_BELOW
        growth, parts = _HASTY_PACE if is_hasty and not is_hard else _PACE
        if is_short and state.window < _LONGEST_WINDOW:
            return state._replace(window=min(growth * state.window, _LONGEST_WINDOW), parts=parts)
        is_plain = needed <= _FIRST_WINDOW and state.done == state.window
        last = 0 if is_plain else min(state.window, _LONGEST_CLOSING)
        last = _CLOSING_FOR_SCALES if is_loose else last
        return state._replace(window=last, parts=parts, is_closing=True)


def is_brisk(scheme: Scheme, layout: Layout) -> bool:
    """Whether one warm-up may serve all chains. On a hard posterior each should try for itself."""
    return scheme.work(layout) < closing.COSTLY and not _is_hard(scheme)


def _is_hard(scheme: Scheme) -> bool:
    return scheme.is_walled or scheme.fineness > _STEEP


def _clipped(number: float, low: float, high: float) -> float:
    return float(min(max(number, low), high))
