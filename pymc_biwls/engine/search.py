"""Find every mode that holds a share of the posterior worth visiting.

A log-concave posterior has one, and one climb finds it. Each way in which a model can fail to be
log-concave adds its own kind of start.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

from pymc_biwls.engine import starts
from pymc_biwls.engine.curvature import Curvature
from pymc_biwls.engine.mode import Mode, climb
from pymc_biwls.engine.propriety import check_proper
from pymc_biwls.engine.target import Target
from pymc_biwls.errors import USE_NUTS, NoFiniteStart, UnsupportedModelError

MOST_MODES = 32  # each needs a warm-up of its own, and a pass for each draw
_NEGLIGIBLE = 8.0  # in log evidence: a 3,000th of the mass, with room for Laplace's error
_SHALLOW = 2.0  # a chain crosses a valley of this depth by itself, if the peaks are alike in width
_UNLIKE = 1.0  # the log ratio of two peaks' volumes from which one metric cannot serve both
_NEAR = 4.0  # sds, within which a mode's own chain goes often
_PATIENCE = 7  # fruitless scattered starts, for each mode known, after which no more are tried
_SCOUTING_ROWS = 2000  # enough to show the basins of a taller design
_BETWEEN = (0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98)  # closer near the ends, for narrow peaks
_LAST_DIGITS = 1e-15
_LOST = (FloatingPointError, np.linalg.LinAlgError)  # a climb far from any mass may overflow


def find_modes(target: Target, curvature: Curvature, firsts: Sequence[np.ndarray]) -> list[Mode]:
    """The modes, weightiest first. `firsts` are the model's initial point and some stand-ins."""
    heights = [target.at(start) for start in firsts]
    if max(heights) == -np.inf:
        raise NoFiniteStart
    best = int(np.argmax(heights))
    first = climb(target, curvature, firsts[best])
    check_proper(target, curvature, first)

    search = _Search(target, curvature, [first])
    with np.errstate(all="ignore"):
        with suppress(*_LOST):
            search.climb_from(starts.with_other_dispersions(target, curvature, first))
        if needs_scattering(target):
            search.climb_from(firsts[:1] if best else [])
            search.scatter(firsts[0])
        search.scan()
    if search.modes[0] is not first:
        check_proper(target, curvature, search.modes[0])
    return search.weighty()


def with_start(
    target: Target, curvature: Curvature, modes: list[Mode], start: np.ndarray
) -> list[Mode]:
    """`modes`, and any more that a climb from a user's `start` leads to."""
    search = _Search(target, curvature, modes, scanned=modes)
    with np.errstate(all="ignore"):
        search.climb_from([start])
        search.scan()
    return search.weighty()


def needs_scattering(target: Target) -> bool:
    """Whether the posterior has a shape about which nothing is known."""
    structure = target.structure
    is_unsure = any(map(starts.is_unsure, structure.likelihoods))
    return is_unsure or structure.has_unknown_terms or not structure.is_linear


class _Search:
    """`modes` holds the distinct modes met so far, weightiest first."""

    def __init__(
        self, target: Target, curvature: Curvature, modes: list[Mode], scanned: Sequence[Mode] = ()
    ) -> None:
        self._target, self._curvature = target, curvature
        self.modes, self._scanned = list(modes), list(scanned)

    def weighty(self) -> list[Mode]:
        return [x for x in self.modes if x.log_evidence >= self.modes[0].log_evidence - _NEGLIGIBLE]

    def climb_from(self, points: Iterable[np.ndarray]) -> bool:
        """Returns whether a new mode was found."""
        known = len(self.modes)
        for point in points:
            with suppress(*_LOST):
                if np.isfinite(self._target.at(point)):
                    self._add(climb(self._target, self._curvature, point))
        return len(self.modes) > known

    def scan(self) -> None:
        while new := [x for x in self.weighty() if not any(x is y for y in self._scanned)]:
            self._scanned.append(new[0])
            peaks, shoulders = starts.along_each_coordinate(self._target, self._curvature, new[0])
            self.climb_from(peaks)
            for point in shoulders:
                self._add_shoulder(point)

    def _add_shoulder(self, point: np.ndarray) -> None:
        """As if it were a mode, unless one is near: jumps need a metric there, and no summit."""
        head = self._target.structure.head
        if all(np.linalg.norm(x.metric.whiten(point[head])) > _NEAR for x in self.modes):
            with suppress(*_LOST):
                shoulder = climb(self._target, self._curvature, point, tolerance=np.inf)
                self._scanned.append(shoulder)
                self._keep(shoulder)

    def scatter(self, initial: np.ndarray) -> None:
        """Try starts until they stop finding anything; on tall data, with a sample of the rows."""
        rng, scout = np.random.default_rng(0), self
        structure = self._target.structure
        enough = max(_SCOUTING_ROWS, 30 * structure.size)
        designs = [likelihood.design for likelihood in structure.likelihoods]
        rows = [rng.choice(x.rows, enough, False) if x.rows > 2 * enough else None for x in designs]
        if any(chosen is not None for chosen in rows):
            part = starts.with_rows(self._target, rows)
            scout = _Search(part, Curvature(part), [])
            if not scout.climb_from([self.modes[0].coordinates]):
                scout = self
        points = starts.scattered(scout._target, scout._curvature, scout.modes[0], initial, rng)
        fruitless = tried = 0
        while fruitless < _PATIENCE * min(len(scout.modes), 2 + len(scout.weighty())):
            with suppress(*_LOST):
                fruitless = 0 if scout.climb_from([next(points)]) else fruitless + 1
            if (tried := tried + 1) > _PATIENCE * 2 * len(scout.weighty()) + 3 * _PATIENCE:
                break
        if scout is not self:
            self.climb_from(mode.coordinates for mode in scout.modes)

    def _add(self, mode: Mode) -> None:
        if not np.isfinite(mode.log_evidence) or self._is_rounding_error(mode.coordinates):
            return
        is_best = not self.modes or mode.height > self.modes[0].height + _NEGLIGIBLE
        if not (mode.is_summit or is_best):
            return
        twin = next((k for k, known in enumerate(self.modes) if self._is_one(known, mode)), None)
        if twin is None:
            self._keep(mode)
        elif mode.log_evidence > self.modes[twin].log_evidence + _SHALLOW:
            del self.modes[twin]
            self._keep(mode)

    def _keep(self, mode: Mode) -> None:
        self.modes.append(mode)
        self.modes.sort(key=lambda found: -found.log_evidence)
        if len(self.weighty()) > MOST_MODES:
            places = np.array([found.coordinates for found in self.weighty()])
            head = self._target.structure.head
            spread = places[:, head].std(axis=0) / np.linalg.norm(self.modes[0].metric.root, axis=1)
            raise UnsupportedModelError(
                f"The posterior has more than {MOST_MODES} separate modes, which differ most in "
                f"{self._target.structure.label(head[np.argmax(spread)])}, and no chain of this "
                f"step could weigh them all. Choose priors that single out fewer, or: {USE_NUTS}"
            )

    def _is_rounding_error(self, point: np.ndarray) -> bool:
        """Whether the last digits decide the height, as they do for a Beta of shape 1e20."""
        nudges = np.random.default_rng(0).uniform(-_LAST_DIGITS, _LAST_DIGITS, (4, len(point)))
        heights = np.array([self._target.at(point * (1 + nudge)) for nudge in [0, *nudges]])
        return bool(np.ptp(heights[np.isfinite(heights)]) > 1)

    def _is_one(self, first: Mode, second: Mode) -> bool:
        """Whether one chain with one metric serves both."""
        target, head = self._target, self._target.structure.head
        gap = second.coordinates - first.coordinates
        ends = [x.metric.whiten(x.metric.offset + gap[head]) for x in (first, second)]
        if not target.structure.has_valleys and max(end @ end for end in ends) < 4:
            return True
        target.use(first.metric)
        if target.structure.has_valleys or len(head) == target.structure.size:
            heights = [target.at(first.coordinates + t * gap) for t in (0, *_BETWEEN, 1)]
        else:  # the effects follow the head
            u = np.zeros(target.structure.size)
            u[: len(head)] = ends[0]
            heights = [target.at_whitened(t * u) for t in (0, *_BETWEEN, 1)]
        depth = min(heights[0], heights[-1]) - min(heights[1:-1])
        is_unlike = abs(first.metric.log_determinant - second.metric.log_determinant) > _UNLIKE
        return not depth > (0 if is_unlike else _SHALLOW)
