"""Find where several predictors of a row merge into one number, such as a curve's mean."""

from collections import defaultdict
from collections.abc import Sequence

from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import ancestors, toposort

from pymc_biwls.compat import ops
from pymc_biwls.evaluation import operation


def funnels(log_density: Variable, predictors: Sequence[Variable]) -> dict[Variable, frozenset]:
    """The first results through which alone some predictors act, each with their numbers.

    Every predictor belongs to one. Its own is itself, if it merges with no other.
    """
    nodes = list(toposort([log_density]))
    sources = defaultdict(frozenset, {x: frozenset([k]) for k, x in enumerate(predictors)})
    for node in nodes:
        sources[node.out] = frozenset().union(*(sources[x] for x in node.inputs))
    bent = {x for node in nodes for x in _bent_inputs(node, sources)}
    bent = set(ancestors(bent))

    first = {sources[x]: x for x in predictors}
    for result in (node.out for node in nodes if node.out.dtype == "float64"):
        if (own := sources[result]) and own not in first and result in bent:
            around = set(ancestors([log_density], blockers=[result]))
            if around.isdisjoint(predictors[k] for k in own):
                first[own] = result
    return {result: own for own, result in first.items() if not any(own < x for x in first)}


def _bent_inputs(node: Apply, sources: dict[Variable, frozenset]) -> list[Variable]:
    """The varying inputs in which a node is not linear. A mere sum of terms is no funnel."""
    kind, varying = operation(node.out), [x for x in node.inputs if sources[x]]
    is_scaling = kind is ops.Mul or (kind is ops.TrueDiv and not sources[node.inputs[1]])
    is_sum = kind in (ops.Add, ops.Sub, ops.Neg, ops.Switch, ops.Cast)
    is_test = node.out.dtype == "bool"
    return [] if is_sum or is_test or (is_scaling and len(varying) == 1) else varying
