"""Choose and fit the map of `wide_transport.py`."""

import numpy as np

from pymc_biwls.geometry.curvature import Curvature
from pymc_biwls.geometry.metric import Metric
from pymc_biwls.geometry.starts import dispersions
from pymc_biwls.geometry.wide_transport import WideMap

# The sd of a log noise, as 4 and 12 residual degrees of freedom leave it. Between, nothing changes.
_LOOSE, _TIGHT = 0.35, 0.2
_WORST_CONDITION = 1e8  # of LL', which leaves its log-determinant half of its digits


def fit_wide(curvature: Curvature, old: Metric, draws: np.ndarray) -> WideMap | None:
    """If the noise is loose among some `draws`. The weights at any one of them are exact."""
    density, structure, point = curvature.density, curvature.structure, draws[-1]
    if old.conditionals is None or not density.layout.is_saturated:
        return None
    noises = dispersions(curvature, point)
    least = _TIGHT if isinstance(old.conditionals, WideMap) else _LOOSE
    if not (draws[:, noises].std(axis=0) > least).any():
        return None
    model, mixing = density.working_model([point]), curvature.effect_mixing
    root = model.gram.between(mixing).root
    root = root[is_used := root.any(axis=1)]
    precision, mean = curvature.effect_prior(point)
    scales, sds = model.values[structure.effects.scale], precision**-0.5
    covariance = np.eye(len(root)) + (root * (scales * sds) ** 2) @ root.T
    if not len(root) or np.linalg.cond(covariance) > _WORST_CONDITION:
        return None

    residuals = np.linalg.lstsq(root.T, mixing.T @ model.scores)[0]
    residuals += root @ (model.values[structure.effects.coordinate] - scales * mean)
    head_mixing = curvature.head_mixing(curvature.value_jacobian(point))
    rates = np.zeros(len(structure.head))
    for j in noises:
        there = density.working_model([point + (np.arange(len(point)) == j)]).gram.between(mixing)
        rates[structure.head == j] = np.log(np.linalg.norm(there.root) / np.linalg.norm(root))
    root, coupling = root * sds, model.gram.between(head_mixing).root[is_used]
    root, coupling = (np.ascontiguousarray(x.T) for x in (root, coupling))
    return WideMap(
        mean, sds, root, residuals, structure.head, point[structure.head], coupling, rates
    )
