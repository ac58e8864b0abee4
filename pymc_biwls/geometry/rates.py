"""Let the effects' held weights follow the noise, and the scales of the effects eliminated first.

Under a Normal likelihood a weight goes as 1/σ². Held at one σ, it would leave a funnel in u. So its
inverse is taken for a sum of variances, each a power of one such coordinate, and a constant.
"""

from collections.abc import Sequence

import numpy as np

from pymc_biwls.geometry.curvature import Curvature
from pymc_biwls.geometry.elimination import eliminate
from pymc_biwls.geometry.metric import Metric
from pymc_biwls.geometry.mode import Mode
from pymc_biwls.geometry.scouting import scouted
from pymc_biwls.geometry.starts import dispersions, local_scales
from pymc_biwls.geometry.transport import Conditionals, Following
from pymc_biwls.geometry.whitening import Whitened
from pymc_biwls.matrices import finite

_MOST_FOLLOWED = 8  # each takes one more elimination
_STEP = 0.5
_SLIGHT = 0.01  # a change in weight over that step which is not worth following
_STEEPEST = 2.0  # a variance's power: a steeper one would not hold far
_PASSES = 10  # to the new summit, which lies a few sds away


def with_rates(curvature: Curvature, mode: Mode) -> Mode:
    """Also moved to the summit under the new map, which integrates the effects out better."""
    metric = with_following(curvature, mode.metric, [mode.coordinates])
    if metric is mode.metric:
        return mode
    whitened = Whitened(curvature.density, metric)
    summit = scouted(whitened, whitened.through(mode.coordinates), _PASSES)
    metric = metric.moved(summit.u[: len(curvature.structure.head)])
    return mode._replace(coordinates=summit.coordinates, height=summit.height, metric=metric)


def with_following(
    curvature: Curvature, metric: Metric, points: Sequence[np.ndarray] | np.ndarray
) -> Metric:
    """For a metric that was fitted to the `points`."""
    structure, density, held = curvature.structure, curvature.density, metric.conditionals
    if not isinstance(held, Conditionals):
        return metric
    centre = np.mean(points, axis=0)
    noises, scales = dispersions(curvature, centre), structure.drivers[:0]
    is_coupled = len(held.coupling.entry) or held.loadings.size
    if is_coupled and not len(structure.effects.link_source):  # a correlation has no such power
        is_global = ~(local_scales(structure) | structure.is_curved)
        scales = np.setdiff1d(structure.drivers[is_global[structure.drivers]], noises)
    if not len(followed := np.append(noises, scales)[:_MOST_FOLLOWED]):
        return metric
    model, weights = density.working_model(points), held.weight
    head_mixing = curvature.head_mixing(curvature.value_jacobian(centre))

    @np.errstate(all="ignore")
    def rise(moved: int, step: float) -> np.ndarray:
        """In the inverse weights, as a share of each."""
        shifted = points + step * (np.arange(structure.size) == moved)
        if moved in noises:
            there = density.working_model(shifted)
        else:
            values = np.mean([density.leaves.at(x)[len(x) :] for x in shifted], axis=0)
            there = model._replace(values=np.append(model.values[: len(centre)], values))
        return finite(weights / eliminate(curvature, there, head_mixing)[0].weight - 1)

    found = {}
    for j in followed:
        if abs(up := rise(j, _STEP)).max() > _SLIGHT and (down := rise(j, -_STEP)).any():
            power = np.log(abs(up).sum() / abs(down).sum()) / _STEP
            power = np.copysign(np.clip(abs(power), _SLIGHT, _STEEPEST), up.sum())
            found[j] = power, (up / np.expm1(power * _STEP)).clip(0, 1)
    if not found:
        return metric
    powers, shares = map(np.array, zip(*found.values(), strict=True))
    shares /= np.maximum(shares.sum(axis=0), 1)
    following = Following(structure.head.searchsorted([*found]), powers, shares)
    return metric._replace(conditionals=held._replace(following=following))
