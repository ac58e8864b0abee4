"""Fit the metric and choose the sub-steps, in rounds, for as long as the posterior needs.

Every choice rests on counts and acceptance, never on the clock, so a seed repeats.
"""

from collections.abc import Callable, Generator, Iterator
from dataclasses import replace

import numpy as np

from pymc_biwls.engine.batch import Batch, joined
from pymc_biwls.engine.chain import MAX_REPEATS, MAX_SUBSTEPS, Chain, Scheme
from pymc_biwls.engine.curvature import Curvature, working_model
from pymc_biwls.engine.fitting import fit_metric

_ROUNDS = (24, 48, 96, 192, 384)
_USUAL_MOST = 360
_COSTLY = 3e6  # work in a transition from which more draws serve as well as more repeats
_TINY = 30_000  # work up to which a sub-step costs less than recording a draw does
_POINTS_FOR_WEIGHTS = 16
_UNFIT = 0.75  # a correlation from draw to draw that leaves one effective draw in seven


class WarmUp:
    """Adapts `chain` while it is iterated, and yields the draws that it makes on the way.

    Afterwards `laggard` is the coordinate that still hardly moves, if there is one.
    """

    def __init__(
        self,
        chain: Chain,
        advance: Callable[[int], Batch],
        target_accept: float | None,
        at_least: int,
    ) -> None:
        self.laggard: int | None = None
        self._advance, curvature = advance, Curvature(chain.target)
        self._chain, self._curvature, self._at_least = chain, curvature, at_least
        self._structure, self._target_accept = chain.target.structure, target_accept
        self._longest = np.inf
        self._head: list[np.ndarray] = []
        self._gradients: list[np.ndarray] = []

    def __iter__(self) -> Iterator[Batch]:
        chain, done = self._chain, 0
        has_scales = self._structure.has_scales
        chain.scheme = Scheme(fineness=3.0 if has_scales else 1.0)
        for number, length in enumerate(_ROUNDS):
            draws = yield from self._tune_fineness(length)
            done += length
            change = self._refit(draws, is_first=number == 0)
            # An easy posterior needs a rough fit only, and a hard one repays a long warm-up.
            needed = min(25 * (chain.scheme.substeps - 0.5) + 100 * has_scales, _USUAL_MOST)
            has_settled = change < 0.4 + 0.6 * number and self._longest == np.inf
            if done >= max(needed, self._at_least / 2) and has_settled:
                break
        if done > _ROUNDS[0]:
            draws = yield from self._tune_fineness(144 if has_scales else min(length, 96))
            self._choose_repeats(draws, has_scales)

    def _target_rejection(self) -> float:
        if self._target_accept is not None:
            return 1 - self._target_accept
        # Rejections gather in the tails, so few are wanted while a sub-step or two avoid them.
        # Against a wall they fall slowly, and finer paths would cost more than they gain.
        fewest = 0.025 if self._structure.work < _TINY else 0.045
        return float(
            np.interp(np.log2(self._chain.scheme.fineness), [1.5, 3, 5], [fewest, 0.1, 0.15])
        )

    def _tune_fineness(self, length: int) -> Generator[Batch, None, Batch]:
        """Rejections fall as the square of the fineness: estimate the constant, and solve."""
        chain, batches = self._chain, []
        rejections = exposure = 0.0
        size = max(8, length // 4)
        # Later on, a run of rejections more often means a passing visit to a wall.
        growth = 2.5 if length < _ROUNDS[2] or chain.scheme.fineness < 8 else 1.3
        for _ in range(length // size):
            batches.append(self._advance(size))
            yield batches[-1]
            rejection, fineness = 1 - batches[-1].statistic("accept").mean(), chain.scheme.fineness
            rejection -= self._shorten_at_boundary(batches[-1])
            if rejection > 0.7 and length < _ROUNDS[2]:
                rejections, exposure, wanted = 0.0, 0.0, 2.5 * fineness
            else:
                rejections = 0.8 * rejections + rejection
                exposure = 0.8 * exposure + fineness**-2
                wanted = np.sqrt(rejections / exposure / self._target_rejection())
            wanted = np.clip(
                wanted, max(1.0, 0.6 * fineness), min(growth * fineness, 20 * MAX_SUBSTEPS)
            )
            chain.scheme = chain.scheme._replace(fineness=float(wanted))
        return joined(batches)

    def _shorten_at_boundary(self, draws: Batch) -> float:
        """The share of paths that ended beyond a hard constraint: only shorter ones avoid it."""
        scheme, lost = self._chain.scheme, draws.statistic("numerical_failures").mean()
        if self._longest == np.inf and (scheme.fineness < 6 or lost < 0.1):
            return 0.0  # coarse paths overflow too
        self._longest = float(np.clip(scheme.turns * np.exp(2 * (0.35 - lost)), 1e-3, 2))
        self._chain.scheme = scheme._replace(turns=self._longest)
        return float(lost)

    def _refit(self, draws: Batch, is_first: bool) -> float:
        """Refit the metric and the length of a path, and return how far the metric moved."""
        chain, structure, old = self._chain, self._structure, self._chain.target.metric
        if is_first:
            draws = draws.part(slice(draws.draws // 3, None))
        self._head = [*self._head[-1:], draws.coordinates[:, structure.head]]
        self._gradients = [*self._gradients[-1:], old.colour_gradient(draws.head_gradients)]
        head, gradients = np.concatenate(self._head), np.concatenate(self._gradients)
        if is_first:
            self._head, self._gradients = [], []

        points = draws.coordinates[:: -max(2, draws.draws // _POINTS_FOR_WEIGHTS)]
        metric = fit_metric(structure, self._curvature, working_model(chain.target, points))
        if self._longest == np.inf:
            metric = metric.corrected(head, gradients)
        else:
            metric = replace(old.matched(head), conditionals=metric.conditionals)
        chain.use(metric)

        # A quarter turn decorrelates a coordinate only if the metric has its sd.
        excess = head.std(axis=0) / np.linalg.norm(metric.root, axis=1)
        noise = np.sqrt(np.log(2 * len(excess) + 1) / len(head))
        turns = min(float(np.clip(excess.max(initial=1) - noise, 1, 8)), self._longest)
        chain.scheme = chain.scheme._replace(turns=turns)
        return old.distance_to(metric)

    def _choose_repeats(self, draws: Batch, has_scales: bool) -> None:
        """Take several transitions to a draw where one leaves the slowest coordinate correlated."""
        head = draws.coordinates[:, self._structure.head]
        centred = head - head.mean(axis=0)
        spread = np.maximum((centred**2).sum(axis=0), 1e-300)
        correlation = (centred[1:] * centred[:-1]).sum(axis=0) / spread
        correlation[np.ptp(head, axis=0) == 0] = 1
        doubt = np.full(len(correlation), np.sqrt(2 * np.log(len(correlation) + 1) / len(head)))
        structure, scheme = self._structure, self._chain.scheme
        is_slow = structure.coordinates_of(structure.other_terms)
        is_slow[structure.drivers] = True
        wanted, least, is_plain = 0.25, 1, not is_slow.any()
        if has_scales or scheme.fineness > 2.2 + 0.4 * is_plain:
            # Scales and dispersions have slow tails that a short window misses.
            doubt[is_slow[structure.head]] = 0
            if structure.work < _TINY or not (is_plain or has_scales):
                wanted, least = 0.15, 2
        worst = np.clip((correlation - doubt).max(initial=0), wanted, 0.9)
        repeats = np.clip(np.ceil(np.log(wanted) / np.log(worst)), least, MAX_REPEATS)
        if scheme.substeps * structure.work < _COSTLY or has_scales:
            self._chain.scheme = scheme._replace(repeats=int(repeats))
        if correlation.max(initial=0) ** self._chain.scheme.repeats > _UNFIT:
            self.laggard = int(structure.head[correlation.argmax()])
