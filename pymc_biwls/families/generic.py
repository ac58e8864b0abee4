"""Any other row-wise likelihood, from its own log density."""

from collections.abc import Sequence
from functools import partial
from itertools import combinations

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors

from pymc_biwls.compat import ops
from pymc_biwls.evaluation import copied, flattened, operation, stabilised
from pymc_biwls.families.base import Family, Row
from pymc_biwls.families.derivatives import cancelling_maxima, derivative
from pymc_biwls.families.expansion import weight_pairs
from pymc_biwls.families.funnels import funnels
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
    return flattened(stabilised(outputs, *stages), {}, _cheaper)


def _cheaper(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
    """A power of an exponential would take that exponential's logarithm."""
    if operation(node.out) is ops.Pow and operation(inputs[0]) is ops.Exp:
        return [pt.exp(inputs[0].owner.inputs[0] * inputs[1]).astype(node.out.dtype)]
    return copied(node, inputs)


def _row(template: Variable, inputs: list[Variable], count: int, *arguments: Variable) -> Row:
    """By the chain rule through the row's funnels, which makes the weights Gauss-Newton's."""
    predictors = arguments[:count]
    (whole,) = _stabilised([clone_replace(template, dict(zip(inputs, arguments, strict=True)))])
    merged = funnels(whole, predictors)
    stand_ins = {result: pt.dscalar() for result in merged}
    outer = _outer_row(clone_replace(whole, stand_ins), list(stand_ins.values()))
    graphs = [outer.log_density, *outer.scores, *outer.weights.values()]
    log_density, *graphs = clone_replace(graphs, {x: y for y, x in stand_ins.items()})
    scores, weights = graphs[: len(merged)], graphs[len(merged) :]

    place, slope = {}, {}
    for number, (result, members) in enumerate(merged.items()):
        for k in members:
            found = derivative(result, predictors[k])
            place[k], slope[k] = number, pt.constant(0.0) if found is None else _defined(found)
    by_place = dict(zip(outer.weights, weights, strict=True))
    pairs = {x: tuple(sorted(map(place.__getitem__, x))) for x in weight_pairs(count)}
    return Row(
        log_density,
        [scores[place[k]] * slope[k] for k in range(count)],
        {(k, m): by_place[x] * slope[k] * slope[m] for (k, m), x in pairs.items() if x in by_place},
    )


def _defined(slope: Variable) -> Variable:
    """A slope that is NaN where the density is fine would wall off that part of the posterior."""
    return pt.switch(pt.isnan(slope), 0.0, slope)


def _outer_row(log_density: Variable, predictors: list[Variable]) -> Row:
    held = cancelling_maxima(log_density)
    found = {k: derivative(log_density, x, held) for k, x in enumerate(predictors)}
    active = {k: slope for k, slope in found.items() if slope is not None}
    log_density, *slopes = _stabilised([log_density, *active.values()], "specialize")
    scores = dict(zip(active, map(_defined, slopes), strict=True))
    bending = {k: x for k, x in scores.items() if not set(predictors).isdisjoint(ancestors([x]))}

    # Differences of the score, unlike second derivatives, exist at kinks and in the far tails.
    def curvatures(k: int) -> dict[int, Variable]:
        step = _RELATIVE_STEP * (1e-3 + abs(predictors[k]))
        moved = clone_replace(list(bending.values()), {predictors[k]: predictors[k] + step})
        return {m: (scores[m] - ahead) / step for m, ahead in zip(bending, moved, strict=True)}

    hessian = {k: curvatures(k) for k in bending}
    weights = {}
    for k, score in bending.items():
        curvature = abs(hessian[k][k])
        usable = (curvature > 1e-6 * score**2) & (curvature < float("inf"))
        weights[k, k] = pt.switch(usable, curvature, score**2)
    for k, m in combinations(bending, 2):
        limit = pt.sqrt(weights[k, k] * weights[m, m]) / (len(bending) - 1)
        weights[k, m] = 0.95 * _defined(pt.maximum(pt.minimum(hessian[k][m], limit), -limit))
    all_scores = [scores.get(k, pt.constant(0.0)) for k in range(len(predictors))]
    return Row(log_density, all_scores, weights)
