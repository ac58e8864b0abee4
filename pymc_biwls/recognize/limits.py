"""Refuse a model that is too large, before allocating for it."""

from collections.abc import Sequence

import numpy as np
import psutil
from pytensor.graph.traversal import toposort

from pymc_biwls.compat import ops
from pymc_biwls.errors import UnsupportedModelError, too_wide
from pymc_biwls.evaluation import constant, operation
from pymc_biwls.recognize.inspection import data_in
from pymc_biwls.recognize.model_graph import ModelGraph
from pymc_biwls.regression import MAX_DENSE_COEFFICIENTS


def check_size(graph: ModelGraph, sampled: Sequence[str]) -> None:
    """Judge by the dense matrices that multiply the `sampled` variables."""
    values = {graph.values[name] for name in sampled}
    needed = 0
    for name in graph.terms.keys() - graph.values.keys():
        for node in toposort([graph.terms[name]]):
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
                        needed += 8 * largest.size
                        shape = graph.inspector.shape(operand)
                        if shape[axis] > MAX_DENSE_COEFFICIENTS and shape != (1, shape[axis]):
                            raise too_wide(name, shape[axis], MAX_DENSE_COEFFICIENTS)
        if needed > (available := psutil.virtual_memory().available):
            raise UnsupportedModelError(
                f"The design of '{name}' needs {needed / 1e9:,.1f} GB, and "
                f"{available / 1e9:,.1f} GB are free. Use fewer rows or a sparse matrix."
            )
