"""Find every mode that holds a share of the posterior worth visiting.

A log-concave posterior has one, and one climb finds it. Each way in which a model can fail to be
log-concave adds its own kind of start.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

from pymc_biwls.density.density import Density
from pymc_biwls.errors import USE_NUTS, NoFiniteStart, UnsupportedModelError
from pymc_biwls.geometry import starts
from pymc_biwls.geometry.curvature import Curvature
from pymc_biwls.geometry.mode import Mode, ascend, climb
from pymc_biwls.geometry.propriety import check_proper
from pymc_biwls.geometry.scouting import scouted
from pymc_biwls.geometry.whitening import Whitened

MOST_MODES = 32  # each needs a warm-up of its own, and a pass for each draw
_NEGLIGIBLE = 8.0  # in log evidence: a 3,000th of the mass, with room for Laplace's error
_SHALLOW = 2.0  # a chain crosses a valley of this depth by itself, if the peaks are alike in width
_UNLIKE = 1.0  # the log ratio of two peaks' volumes from which one metric cannot serve both
_NEAR = 4.0  # sds, within which a mode's own chain goes often
_SAME = 2.0  # sds, within which two summits are one
_PATIENCE = 7  # fruitless scattered starts, for each mode known, after which no more are tried
_SCOUTING = 150, 1000  # passes: the least that a scout gets, and the most that are of any use
_CLIMB_WORK = 4e7  # that costs as much as the Python in a short climb
_SCOUTING_ROWS = 2000  # enough to show the basins of a taller design
_THINNING = 16  # of a sample of rows whose mode is a step or two from the whole's
_ROWS_FOR_A_COORDINATE = 50  # that such a sample needs
_LAST_STEP = 1.0  # squared sds: on tall data so short a step needs no pass to confirm it
_BETWEEN = (0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98)  # closer near the ends, for narrow peaks
_LAST_DIGITS = 1e-15
_LOST = (FloatingPointError, np.linalg.LinAlgError)  # a climb far from any mass may overflow


def find_modes(curvature: Curvature, firsts: Sequence[np.ndarray]) -> list[Mode]:
    """The modes, weightiest first. `firsts` are the model's initial point and some stand-ins."""
    start, best = _first_start(curvature.density, firsts)
    is_rough = curvature.density.layout.is_tall and not len(curvature.structure.drivers)
    first = climb(curvature, start, tolerance=_LAST_STEP if is_rough else None)
    check_proper(curvature, first)

    search, whitened = _Search(curvature, [first]), Whitened(curvature.density, first.metric)
    with np.errstate(all="ignore"):
        with suppress(*_LOST):
            for point in starts.with_other_dispersions(curvature, first):
                search.leads_elsewhere(whitened, point)
        structure, parts = curvature.structure, curvature.density.layout.parts
        is_known = structure.is_linear and not structure.priors.has_unknown_shape
        if not is_known or any(part.is_unsure for part in parts):
            if best:
                with suppress(*_LOST):
                    search.leads_elsewhere(whitened, firsts[0])
            search.scatter(firsts[0])
        search.scan()
    if search.modes[0] is not first:
        check_proper(curvature, search.modes[0])
    return search.weighty()


def _first_start(density: Density, firsts: Sequence[np.ndarray]) -> tuple[np.ndarray, int]:
    """The highest of `firsts` or, on tall data, where a sample of rows leads; and its number."""
    rng, least = np.random.default_rng(0), _ROWS_FOR_A_COORDINATE * density.structure.size
    rows = [
        np.sort(rng.choice(x.rows, x.rows // _THINNING, replace=False, shuffle=False))
        if x.is_borrowed and x.rows > _THINNING * least
        else None
        for x in (part.design for part in density.layout.parts)
    ]
    if any(chosen is not None for chosen in rows):
        with suppress(NoFiniteStart, *_LOST):
            start, best = _first_start(sample := density.with_rows(rows), firsts)
            mode = climb(Curvature(sample), start, tolerance=density.structure.size)
            here = ascend(Whitened(density, mode.metric), mode.coordinates, _LAST_STEP)
            if here.height > -np.inf:
                return here.coordinates, best
    heights = [density.height(start) for start in firsts]
    if max(heights) == -np.inf:
        raise NoFiniteStart
    return firsts[best := int(np.argmax(heights))], best


def with_start(curvature: Curvature, modes: list[Mode], start: np.ndarray) -> list[Mode]:
    """`modes`, and any more that a climb from a user's `start` leads to."""
    search = _Search(curvature, modes, scanned=modes)
    with np.errstate(all="ignore"):
        search.climb_from([start])
        search.scan()
    return search.weighty()


def _distance(mode: Mode, point: np.ndarray, head: np.ndarray) -> float:
    """In the mode's sds."""
    return float(np.linalg.norm(mode.metric.root.solve((point - mode.coordinates)[head])))


class _Search:
    """`modes` holds the distinct modes met so far, weightiest first."""

    def __init__(
        self, curvature: Curvature, modes: list[Mode], scanned: Sequence[Mode] = ()
    ) -> None:
        self._curvature, self._density = curvature, curvature.density
        self.modes, self._scanned = list(modes), list(scanned)
        self._reached = list(modes)
        """Summits, and scouts' ends that led to them, each with the summit's metric."""
        self._has_valleys = any(part.family.has_valleys for part in self._density.layout.parts)

    def weighty(self) -> list[Mode]:
        return [x for x in self.modes if x.log_evidence >= self.modes[0].log_evidence - _NEGLIGIBLE]

    def climb_from(self, points: Iterable[np.ndarray]) -> bool:
        """Returns whether a new mode was found."""
        count = len(self.modes)
        for point in points:
            with suppress(*_LOST):
                if np.isfinite(self._density.height(point)):
                    self._reached.append(climb(self._curvature, point, known=self._known_near))
                    self._add(self._reached[-1])
        return len(self.modes) > count

    def _known_near(self, here: Mode) -> Mode | None:
        return next((x for x in self.modes if self._are_near(x, here)), None)

    def _are_near(self, first: Mode, second: Mode) -> bool:
        """Under both their metrics, as a narrow peak may stand within a wide one."""
        head, pairs = self._density.structure.head, ((first, second), (second, first))
        distances = (_distance(x, y.coordinates, head) for x, y in pairs)
        return not self._has_valleys and all(distance < _SAME for distance in distances)

    def leads_elsewhere(self, whitened: Whitened, start: np.ndarray) -> bool:
        """Like `climb_from`, but with no climb if a scout ends at a known mode."""
        passes = int(np.clip(_CLIMB_WORK / self._density.work, *_SCOUTING))
        end = scouted(whitened, whitened.through(start), passes, _SAME / 2).coordinates
        head = self._density.structure.head
        for mode in self._reached:
            if _distance(mode, end, head) < _SAME:
                if not self._has_valleys or len(head) == len(end):
                    return False
                ends = (whitened.whitening.whiten(x)[0] for x in (end, mode.coordinates))
                if abs(np.subtract(*ends)).max() < _SAME:
                    return False
        is_new = self.climb_from([end])
        self._reached.append(self._reached[-1]._replace(coordinates=end))
        return is_new

    def scan(self) -> None:
        while new := [x for x in self.weighty() if not any(x is y for y in self._scanned)]:
            self._scanned.append(new[0])
            peaks, shoulders = starts.along_each_coordinate(self._curvature, new[0])
            self.climb_from(peaks)
            for point in shoulders:
                self._add_shoulder(point)

    def _add_shoulder(self, point: np.ndarray) -> None:
        """As if it were a mode, unless one is near: jumps need a metric there, and no summit."""
        head = self._density.structure.head
        if all(np.linalg.norm(x.metric.whiten(point[head])) > _NEAR for x in self.modes):
            with suppress(*_LOST):
                shoulder = climb(self._curvature, point, tolerance=np.inf)
                self._scanned.append(shoulder)
                self._keep(shoulder)

    def scatter(self, initial: np.ndarray) -> None:
        """Try starts until they stop finding anything; on tall data, with a sample of the rows."""
        rng, scout = np.random.default_rng(0), self
        enough = max(_SCOUTING_ROWS, 30 * len(initial))
        designs = [part.design for part in self._density.layout.parts]
        rows = [rng.choice(x.rows, enough, False) if x.rows > 2 * enough else None for x in designs]
        if any(chosen is not None for chosen in rows):
            scout = _Search(Curvature(self._density.with_rows(rows)), [])
            if not scout.climb_from([self.modes[0].coordinates]):
                scout = self
        points = starts.scattered(scout._curvature, scout.modes[0], initial, rng)
        whitened, fruitless, tried = Whitened(scout._density, scout.modes[0].metric), 0, 0
        while fruitless < _PATIENCE * min(len(scout.modes), 2 + len(scout.weighty())):
            with suppress(*_LOST):
                fruitless = (
                    0 if scout.leads_elsewhere(whitened, next(points, initial)) else fruitless + 1
                )
            if (tried := tried + 1) > _PATIENCE * 2 * len(scout.weighty()) + 3 * _PATIENCE:
                break
        if scout is not self:
            self.climb_from(mode.coordinates for mode in scout.modes)

    def _add(self, mode: Mode) -> None:
        if any(mode is known for known in self.modes):
            return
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
            head = self._density.structure.head
            spread = places[:, head].std(axis=0) / self.modes[0].metric.sds
            raise UnsupportedModelError(
                f"The posterior has more than {MOST_MODES} separate modes, which differ most in "
                f"{self._density.structure.label(head[np.argmax(spread)])}, and no chain of this "
                f"step could weigh them all. Choose priors that single out fewer, or: {USE_NUTS}"
            )

    def _is_rounding_error(self, point: np.ndarray) -> bool:
        """Whether the last digits decide the height, as they do for a Beta of shape 1e20."""
        nudges = np.random.default_rng(0).uniform(-_LAST_DIGITS, _LAST_DIGITS, (4, len(point)))
        heights = [self._density.height(point * (1 + nudge)) for nudge in [0, *nudges]]
        return bool(np.ptp([x for x in heights if x > -np.inf] or [0]) > 1)

    def _is_one(self, first: Mode, second: Mode) -> bool:
        """Whether one chain with one metric serves both."""
        if self._are_near(first, second):
            return True
        head, gap = self._density.structure.head, second.coordinates - first.coordinates
        roots = first.metric.root, second.metric.root
        whitened, shares = Whitened(self._density, first.metric), (0, *_BETWEEN, 1)
        if self._has_valleys or len(head) == len(gap):
            heights = [whitened.through(first.coordinates + t * gap).height for t in shares]
        else:
            heights = [whitened.along_head(t * roots[0].solve(gap[head])).height for t in shares]
        depth = min(heights[0], heights[-1]) - min(heights[1:-1])
        is_unlike = abs(roots[0].log_determinant - roots[1].log_determinant) > _UNLIKE
        return not depth > (0 if is_unlike else _SHALLOW)
