"""Refuse structures that would be read rightly, but that no metric of this sampler can follow."""

from collections.abc import Collection

import numpy as np

from pymc_biwls.errors import USE_NUTS, UnsupportedModelError
from pymc_biwls.evaluation import Evaluator
from pymc_biwls.recognize.coordinates import FEWEST_TIED
from pymc_biwls.recognize.model_graph import ModelGraph
from pymc_biwls.regression import Structure


def check_ties(graph: ModelGraph, structure: Structure, exempt: Collection[str]) -> None:
    """Raise for a prior that ties a vector's elements together under a sampled scale."""
    is_scaled = np.zeros(structure.size + 1, dtype=bool)
    is_scaled[structure.effects.coordinate] = True
    is_scaled[np.minimum(structure.products[:, 1:], structure.size)] = True
    sampled = {graph.values[name]: name for name in structure.blocks}
    for term_name, term in graph.terms.items():
        if term_name in exempt:
            continue
        members = [name for value, name in sampled.items() if value in graph.inspector.roots(term)]
        for name in (x for x in members if x == term_name or term_name not in graph.values):
            block = structure.blocks.get(name)
            if not block or np.prod(block.shape) < FEWEST_TIED or graph.transform(name):
                continue
            has_scale = len(members) > 1 or is_scaled[block.span].any()
            if has_scale and _ties_together(graph, term_name, name):
                raise UnsupportedModelError(
                    f"The prior of '{name}' ties its elements together under a sampled scale. This "
                    "step mixes on such a field only if it is Gaussian and enters the predictors "
                    f"linearly, under one scale. {USE_NUTS}"
                )


def _ties_together(graph: ModelGraph, term_name: str, name: str) -> bool:
    """Whether the term fails to be a sum over the variable's elements."""
    term, value, rng = graph.terms[term_name], graph.values[name], np.random.default_rng(0)
    point = {
        root: (start + rng.uniform(-0.3, 0.3, start.shape) * (start.dtype.kind == "f"))
        for root, start in graph.inspector.point.items()
        if root in graph.inspector.roots(term)
    }
    point = {root: np.asarray(x, dtype=root.dtype) for root, x in point.items()}
    height = Evaluator(list(point), [term.sum()])
    step = rng.uniform(0.1, 0.3, value.type.shape).astype(value.dtype)
    half = rng.permutation(step.size).reshape(step.shape) % 2 == 0
    none, first, second, both = (
        height(*(point | {value: point[value] + step * moved}).values())[0]
        for moved in (False, half, ~half, True)
    )
    rounding = 100 * np.finfo(term.dtype).eps * max(abs(none), abs(both))
    return bool(abs(both - first - second + none) > 1e-6 + rounding)
