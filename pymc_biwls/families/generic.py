"""Any other row-wise likelihood, from its own log density."""

from collections.abc import Sequence
from functools import partial

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors, toposort

from pymc_biwls.compat import ops
from pymc_biwls.evaluation import copied, flattened, operation, stabilised
from pymc_biwls.families.base import Family, Row
from pymc_biwls.native.user_code import graph_key

_FINE_STEP = 1e-6  # relative, for a score, which must be smooth enough to be differenced in turn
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


def _partial_derivative(node: Apply, position: int) -> Variable:
    """PyTensor's, or a difference where that is a slow series or is missing.

    Scores only shape the proposal, so the draws stay exact.
    """
    try:
        slope = node.op.pullback(node.inputs, node.outputs, [pt.constant(1.0, dtype="float64")])
        found = slope[position]
        if ops.ScalarLoop not in map(operation, ancestors([found], blockers=node.inputs)):
            return pt.as_tensor(found.astype("float64"))
    except (NotImplementedError, AttributeError):
        pass
    before, x, after = node.inputs[:position], node.inputs[position], node.inputs[position + 1 :]
    step = _FINE_STEP * pt.switch(pt.eq(x, 0), 1.0, abs(x))
    return (node.op(*before, x + step, *after) - node.out) / step


def _derivative(output: Variable, predictor: Variable) -> Variable | None:
    """Forwards through the graph, so that a NaN in a branch that is not taken stays there."""
    slopes = {predictor: pt.constant(1.0, dtype="float64")}
    for node in toposort([output]):
        kind = operation(node.out)
        moving = [
            k for k, x in enumerate(node.inputs) if x in slopes and (kind, k) != (ops.Switch, 0)
        ]
        if not moving or not node.out.dtype.startswith("float"):
            continue
        if kind is ops.Switch:
            branches = (slopes.get(x, 0.0) for x in node.inputs[1:])
            slopes[node.out] = pt.switch(node.inputs[0], *branches)
            continue
        slope = sum(_partial_derivative(node, k) * slopes[node.inputs[k]] for k in moving)
        # The exponential of an impossible event's log probability is zero, and stays so.
        is_flat = kind in (ops.Exp, ops.Softplus)
        slopes[node.out] = pt.switch(pt.eq(node.out, 0), 0.0, slope) if is_flat else slope
    return slopes.get(output)


def _row(template: Variable, inputs: list[Variable], count: int, *arguments: Variable) -> Row:
    predictors = arguments[:count]
    (log_density,) = _stabilised(
        [clone_replace(template, dict(zip(inputs, arguments, strict=True)))]
    )
    found = {k: _derivative(log_density, predictor) for k, predictor in enumerate(predictors)}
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
