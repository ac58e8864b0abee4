"""Refuse a model that is too large, before allocating for it."""

import math
from collections.abc import Sequence

import numpy as np
from pytensor.graph.traversal import toposort

from pymc_biwls.compat import ops
from pymc_biwls.density.layout import is_long, is_wide
from pymc_biwls.errors import USE_NUTS, UnsupportedModelError, check_memory, too_wide
from pymc_biwls.evaluation import constant, operation
from pymc_biwls.recognize.inspection import data_in
from pymc_biwls.recognize.model_graph import ModelGraph
from pymc_biwls.regression import MAX_DENSE_COEFFICIENTS

# Of a dense covariance that is factored for each gradient, and of one that is decomposed once
MOST_SAMPLED_ORDER, MOST_FIXED_ORDER = 1000, 5000
_MOST_KRONECKER_ORDER = 128  # past which NUTS, which never forms the product, is the faster


def check_order(owner: str, order: int, limit: int) -> None:
    if order > limit:
        raise UnsupportedModelError(
            f"The covariance of {owner} is dense, of order {order:,}, and the limit is {limit:,}. "
            f"Use pm.gp.HSGP, or a sparse prior such as pm.AR or pm.ICAR, or: {USE_NUTS}"
        )


def check_size(graph: ModelGraph, sampled: Sequence[str]) -> None:
    """Judge by the dense matrices that multiply the `sampled` variables."""
    values = {graph.values[name] for name in sampled}
    for name in sampled:
        if graph.distributions[name].name == "multivariate_normal":
            check_order(f"'{name}'", graph.values[name].type.shape[-1], MOST_FIXED_ORDER)
    copied = 0
    for name in graph.terms.keys() - graph.values.keys():
        orders = []
        for node in toposort([graph.terms[name]]):
            if (
                operation(node.outputs[0]) is ops.Cholesky
                and graph.inspector.roots(node.out) & values
            ):
                orders.append(graph.inspector.shape(node.inputs[0])[-1])
                check_order(f"a process in '{name}'", orders[-1], MOST_SAMPLED_ORDER)
            if (
                operation(node.outputs[0]) not in ops.DOTS
                or not graph.inspector.roots(node.out) & values
            ):
                continue
            for axis, operand in zip((-1, -2), node.inputs, strict=True):
                if not graph.inspector.roots(operand):
                    matrices = (constant(x) for x in data_in([operand]))
                    largest = max(matrices, key=np.size)
                    if isinstance(largest, np.ndarray) and largest.ndim == 2:
                        copied += 0 if is_long(*largest.shape) else largest.size
                        shape = graph.inspector.shape(operand)
                        width = shape[axis]
                        if width > MAX_DENSE_COEFFICIENTS and not is_wide(
                            math.prod(shape) // width, width
                        ):
                            raise too_wide(name, shape[axis], MAX_DENSE_COEFFICIENTS)
        if len(orders) > 1 and (order := math.prod(orders)) in map(graph.inspector.size, values):
            check_order(f"a Kronecker process in '{name}'", order, _MOST_KRONECKER_ORDER)
        check_memory(name, copied)
