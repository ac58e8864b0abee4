"""Refuse a model that is too large, before allocating for it."""

from collections.abc import Sequence

import numpy as np
import psutil
from pytensor.graph.traversal import toposort

from pymc_biwls.errors import USE_NUTS, UnsupportedModelError
from pymc_biwls.evaluation import constant, operation
from pymc_biwls.recognize.graphs import data_in
from pymc_biwls.recognize.model_graph import ModelGraph
from pymc_biwls.structure import MAX_DENSE_COEFFICIENTS

_TOO_WIDE = (
    "'{name}' has {count:,} dense coefficients, and the limit is "
    f"{MAX_DENSE_COEFFICIENTS:,}. Pass indicator columns as an index or a sparse matrix, "
    "or sample with NUTS."
)


def check_size(graph: ModelGraph, sampled: Sequence[str]) -> None:
    """Judge by the dense matrices that multiply the `sampled` variables."""
    values = {graph.values[name] for name in sampled}
    needed = 0
    for name in graph.terms.keys() - graph.values.keys():
        for node in toposort([graph.terms[name]]):
            if operation(node.outputs[0]) != "Dot" or not graph.graphs.roots(node.out) & values:
                continue
            for axis, operand in zip((-1, -2), node.inputs, strict=True):
                if not graph.graphs.roots(operand):
                    matrices = (constant(x) for x in data_in([operand]))
                    largest = max(matrices, key=np.size)
                    if isinstance(largest, np.ndarray) and largest.ndim == 2:
                        needed += 8 * largest.size
                        count = graph.graphs.shape(operand)[axis]
                        if count > MAX_DENSE_COEFFICIENTS and graph.graphs.shape(operand) != (
                            1,
                            count,
                        ):
                            raise UnsupportedModelError(_TOO_WIDE.format(name=name, count=count))
        if needed > (available := psutil.virtual_memory().available):
            raise UnsupportedModelError(
                f"The design of '{name}' needs {needed / 1e9:,.1f} GB, and "
                f"{available / 1e9:,.1f} GB are free. Use fewer rows or a sparse matrix."
            )


def check_head(likelihoods: Sequence[str], head: int, products: int, coordinates: int) -> None:
    """Judge by the coordinates that the metric must treat densely."""
    name = "', '".join(likelihoods)
    if products > 4 * coordinates + 1000:
        raise UnsupportedModelError(
            f"'{name}' is not a regression: its coefficients are multiplied together by Mul, in "
            f"{products:,} pairs. {USE_NUTS}"
        )
    if head > MAX_DENSE_COEFFICIENTS:
        raise UnsupportedModelError(_TOO_WIDE.format(name=name, count=head))
