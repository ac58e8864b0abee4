"""Any other row-wise likelihood, from its own log density."""

from collections.abc import Sequence
from functools import partial

import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace

from pymc_biwls.evaluation import copied, flattened, stabilised
from pymc_biwls.families.base import Family, Row
from pymc_biwls.families.derivatives import derivative
from pymc_biwls.native.user_code import graph_key

_RELATIVE_STEP = 1e-5  # for a weight


def generic_family(
    name: str,
    log_density: Variable,
    predictors: Sequence[Variable],
    outcomes: Sequence[Variable],
    has_valleys: bool,
) -> Family:
    """The family whose row has the scalar graph `log_density`."""
    inputs = [*predictors, *outcomes]
    row = partial(_row, log_density, inputs, len(predictors))
    key = graph_key(inputs, [log_density])
    return Family(name, "its own", row, has_valleys=has_valleys, generic_key=key)


def _stabilised(outputs: list[Variable], *stages: str) -> list[Variable]:
    return flattened(stabilised(outputs, *stages), {}, copied)


def _row(template: Variable, inputs: list[Variable], count: int, *arguments: Variable) -> Row:
    predictors = arguments[:count]
    (log_density,) = _stabilised(
        [clone_replace(template, dict(zip(inputs, arguments, strict=True)))]
    )
    found = {k: derivative(log_density, predictor) for k, predictor in enumerate(predictors)}
    active = {k: slope for k, slope in found.items() if slope is not None}
    log_density, *slopes = _stabilised([log_density, *active.values()], "specialize")
    # A score that is NaN where the density is fine would wall off that part of the posterior.
    scores = {k: pt.switch(pt.isnan(x), 0.0, x) for k, x in zip(active, slopes, strict=True)}

    # Differences of the score, unlike second derivatives, exist at kinks and in the far tails.
    def curvatures(k: int) -> dict[int, Variable]:
        step = _RELATIVE_STEP * (1e-3 + abs(predictors[k]))
        moved = clone_replace(list(scores.values()), {predictors[k]: predictors[k] + step})
        return {m: (scores[m] - ahead) / step for m, ahead in zip(scores, moved, strict=True)}

    hessian = {k: curvatures(k) for k in scores}
    weights = {}
    for k, score in scores.items():
        curvature = abs(hessian[k][k])
        usable = (curvature > 1e-6 * score**2) & (curvature < float("inf"))
        weights[k, k] = pt.switch(usable, curvature, score**2)
    for k in scores:
        for m in (m for m in scores if m > k):
            limit = pt.sqrt(weights[k, k] * weights[m, m]) / (len(scores) - 1)
            bounded = pt.maximum(pt.minimum(hessian[k][m], limit), -limit)
            weights[k, m] = pt.switch(pt.isnan(bounded), 0.0, 0.95 * bounded)
    return Row(log_density, [scores.get(k, pt.constant(0.0)) for k in range(count)], weights)
