"""From the warm-up's last draws, how long paths should be and how many go into a draw."""

import numpy as np

from pymc_biwls.density.layout import Layout
from pymc_biwls.geometry.metric import Metric
from pymc_biwls.mcmc.batch import Batch, largest_noise, mobility
from pymc_biwls.mcmc.held import MAX_SUBSTEPS, Scheme

_CHEAP = 30_000  # a sub-step of that work costs less than a record does
_SUBSTEP_OVERHEAD = 4000  # work, which only the smallest models notice
_BRISK = 2e5  # work in a transition, up to which the search takes longer than the draws
_SKEWED = 2.6  # the fineness from which a posterior has slow tails that a short window misses
_CORRELATION, _CHEAP_CORRELATION = 0.25, 0.15  # from draw to draw, that repeats bring it down to
MOST_REPEATS = 4
ROAMING = 1.2  # turns, which a scale needs if it roams beyond its metric, and noise never asks
_LOOSE = 1 / 8  # the sd of a log scale whose variance lies within four sds of zero
COSTLY = 3e6  # work in a transition from which more draws serve as well as more repeats
_TIGHT = 0.05  # the sd of a log scale that 200 groups give, and at which it is nearly Normal
_STAYS = 0.04  # the share of draws that may repeat the last, where a test of rows rejects
_CREEPING = 0.15  # a mobility that is far below any noise, even in the shortest window
_UNFIT = 0.9  # a correlation that leaves one effective draw in twenty


def is_cheap(layout: Layout) -> bool:
    return Scheme().work(layout) < _CHEAP


def has_loose_scales(layout: Layout, metric: Metric) -> bool:
    """Whether some scale may have a long tail, which only a long window shows."""
    structure = layout.structure
    if structure.fields or len(structure.local_scales):
        return structure.has_scales
    sds = metric.sds[structure.head.searchsorted(structure.drivers)]
    return structure.has_scales and bool((sds > _TIGHT).any())


def is_stalled(layout: Layout, draws: Batch) -> bool:
    """Whether a coordinate crept, as under too narrow a metric, which acceptance hides."""
    return bool(mobility(draws.coordinates[:, layout.structure.head]).min(initial=1) < _CREEPING)


def may_run_further(scheme: Scheme, draws: Batch) -> bool:
    """Whether some coordinate is slower than repeats can mend, and paths could be doubled."""
    slowest = 1 - mobility(draws.coordinates).min()
    return slowest > _CORRELATION ** (1 / MOST_REPEATS) and 2 * scheme.substeps <= MAX_SUBSTEPS


def ran_further(short: Batch, doubled: Batch) -> bool:
    """Whether doubled paths beat two short ones, as they do until the slowest coordinate turns."""
    variances = np.vstack([short.coordinates, doubled.coordinates]).var(axis=0)
    before, after = (mobility(x.coordinates, variances).min() for x in (short, doubled))
    return bool(after > 2 * before)


def with_repeats(layout: Layout, metric: Metric, scheme: Scheme, draws: Batch) -> Scheme:
    """Take several transitions to a draw where one leaves the slowest coordinate correlated."""
    structure, wanted, least = layout.structure, _CORRELATION, 1
    doubt = np.full(structure.size, largest_noise(draws.coordinates))
    doubt[structure.head] = largest_noise(draws.coordinates[:, structure.head])
    is_latent = len(structure.effects.coordinate) and not structure.is_linear
    if is_latent and scheme.work(layout) < _BRISK:  # a needless repeat then costs little
        doubt[structure.head] = 0
    if structure.has_scales or scheme.fineness > _SKEWED:
        slow = np.union1d(structure.head_with_terms, structure.drivers).astype(int)
        doubt[slow] = 0
        if is_cheap(layout) or (len(slow) and not structure.has_scales):
            wanted, least = _CHEAP_CORRELATION, 2
        elif structure.has_scales and (scheme.turns > ROAMING or _is_loose(layout, metric)):
            least = MOST_REPEATS - 1
    if scheme.guide:  # a short window misses the runs of rejections beside a steep side
        least = max(least, 2)
    elif scheme.work(layout) > COSTLY and not structure.has_scales:
        return scheme
    worst = (1 - mobility(draws.coordinates) - doubt).max(initial=wanted)
    return scheme._replace(repeats=_repeats_for(worst, wanted, least))


def with_far_paths(layout: Layout, scheme: Scheme) -> Scheme:
    """Where a posterior that need not be log-concave has been seen to roam beyond its metric."""
    is_curved = any(part.is_unsure for part in layout.parts)
    is_roaming = scheme.turns > ROAMING and not scheme.is_walled
    return scheme._replace(has_far_paths=is_curved and is_roaming)


def with_spare_repeats(layout: Layout, scheme: Scheme, draws: Batch) -> Scheme:
    """More where they cost next to nothing, as beside a pass where a sample of rows rejects."""
    rejected = 1 - draws.statistic("accept").mean() if layout.test_work else 0
    free = (2 + (scheme.fineness > _SKEWED)) * (scheme.work(layout) < _CHEAP)
    return scheme._replace(repeats=_repeats_for(rejected, _STAYS, max(scheme.repeats, free)))


def with_idle_repeats(layout: Layout, scheme: Scheme, idle: float) -> Scheme:
    """As many as fit into some `idle` work for each draw, until the draws are independent."""
    most = MOST_REPEATS + scheme.repeats
    fitting = idle // (scheme.work(layout) + _SUBSTEP_OVERHEAD * scheme.substeps)
    return scheme._replace(repeats=int(max(scheme.repeats, min(fitting, most))))


def laggard(layout: Layout, metric: Metric, scheme: Scheme, draws: Batch) -> int | None:
    """A coordinate that hardly moves. It shows too small a variance, so the metric's counts too."""
    head = metric.warp.undone(draws.coordinates)[:, layout.structure.head]
    lagging = 1 - mobility(head, np.maximum(head.var(axis=0), metric.sds**2))
    is_unfit = lagging.max(initial=0) ** scheme.repeats > _UNFIT
    return int(layout.structure.head[lagging.argmax()]) if is_unfit else None


def _is_loose(layout: Layout, metric: Metric) -> bool:
    """Whether a field can take up the noise, whose log then strays, seldom but for long."""
    places = layout.structure.head.searchsorted(layout.dispersions)
    return bool((metric.sds[places] > _LOOSE).any())


def _repeats_for(rate: float, wanted: float, least: int) -> int:
    """The fewest transitions over which `rate` compounds to `wanted`."""
    return next((k for k in range(least, MOST_REPEATS) if rate**k <= wanted), MOST_REPEATS)
