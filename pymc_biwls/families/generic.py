"""Any other row-wise likelihood, from its own log density."""

from collections.abc import Sequence
from functools import partial

import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.rewriting.utils import rewrite_graph

from pymc_biwls.families.base import Family, Row
from pymc_biwls.native.graph_routine import graph_key


def generic_family(
    name: str, log_density: Variable, predictors: Sequence[Variable], outcomes: Sequence[Variable]
) -> Family:
    """The family whose row has the scalar graph `log_density`."""
    inputs = [*predictors, *outcomes]
    row = partial(_row, log_density, inputs, len(predictors))
    return Family(name, "its own", row, key=graph_key(inputs, [log_density]))


def _stabilised(outputs: list[Variable]) -> list[Variable]:
    return rewrite_graph(outputs, include=("canonicalize", "stabilize", "specialize"), clone=False)


def _derivatives(value: Variable, predictors: Sequence[Variable]) -> list[Variable]:
    return pytensor.grad(value, list(predictors), disconnected_inputs="ignore")


def _row(template: Variable, inputs: list[Variable], count: int, *arguments: Variable) -> Row:
    predictors = arguments[:count]
    copy = clone_replace(template, dict(zip(inputs, arguments, strict=True)))
    log_density = rewrite_graph(copy, include=("canonicalize", "stabilize"))
    log_density, *scores = _stabilised([log_density, *_derivatives(log_density, predictors)])

    # Differences of the score, unlike second derivatives, exist at kinks and in the far tails.
    def curvatures(k: int) -> list[Variable]:
        step = 1e-5 * (1e-3 + abs(predictors[k]))
        moved = clone_replace(scores, {predictors[k]: predictors[k] + step})
        return [(score - ahead) / step for score, ahead in zip(scores, moved, strict=True)]

    hessian = [curvatures(k) for k in range(count)]
    weights = {}
    for k, score in enumerate(scores):
        curvature = abs(hessian[k][k])
        usable = (curvature > 1e-6 * score**2) & (curvature < float("inf"))
        weights[k, k] = pt.switch(usable, curvature, pt.switch(pt.isnan(score), 0.0, score**2))
    for k in range(count):
        for m in range(k + 1, count):
            limit = pt.sqrt(weights[k, k] * weights[m, m]) / (count - 1)
            bounded = pt.maximum(pt.minimum(hessian[k][m], limit), -limit)
            weights[k, m] = pt.switch(pt.isnan(bounded), 0.0, 0.95 * bounded)
    return Row(log_density, scores, weights)
