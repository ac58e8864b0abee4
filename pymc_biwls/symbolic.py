"""The default transition as one plain PyTensor graph, which the compiled chain must agree with.

The density is PyMC's own, and every gradient is PyTensor's.
"""

from typing import Any

import numpy as np
import pytensor.tensor as pt
import scipy.sparse as sp
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace

from pymc_biwls.geometry.dense_transport import DenseMap
from pymc_biwls.geometry.field_transport import FieldMap
from pymc_biwls.geometry.metric import Metric
from pymc_biwls.geometry.transport import BATCH
from pymc_biwls.geometry.wide_transport import WideMap
from pymc_biwls.mcmc import kernel
from pymc_biwls.posterior import Posterior


def transition(posterior: Posterior, metric: Metric, u: Variable, *plan: Any) -> list:
    """The next u, and the log Hastings ratio. `plan` is as for `kernel.transition`."""

    def log_density(u: Variable) -> Variable:
        coordinates, log_jacobian = transport(posterior, metric, u)
        return _at(posterior, coordinates, posterior.coordinates.log_density()) + log_jacobian

    return kernel.transition(log_density, u, *plan)


def transport(posterior: Posterior, metric: Metric, u: Variable) -> tuple[Variable, Variable]:
    """The coordinates of u, and the log Jacobian. The effects are one triangular system."""
    structure = posterior.layout.structure
    head, effects, count = structure.head, structure.effects, len(structure.effects.coordinate)
    x = pt.zeros(structure.size)[head].set(metric.offset + metric.root.matrix @ u[: len(head)])
    local, first = structure.local_scales, structure.size - count
    if len(local):
        x = x[local].set(metric.local.offset + metric.local.sds * u[len(head) : first])
    log_head_jacobian = pt.constant(metric.root.log_determinant)
    if len(skewed := metric.warp.coordinate):
        level, slope, bend, knee, width = metric.warp.shapes
        d = x[skewed] - knee
        x = x[skewed].set(warped := level + slope * d + bend * pt.sqrt(d**2 + width**2))
        log_head_jacobian += pt.log(pt.grad(warped.sum(), d)).sum()
    if (held := metric.conditionals) is None:
        return x, log_head_jacobian

    values = _values(posterior, x)
    if isinstance(held, FieldMap | DenseMap):
        field = (
            _sparse_field(held, values, x)
            if isinstance(held, FieldMap)
            else _dense_field(held, values, x)
        )
        z, log_jacobian = _coloured(u[first:], *field)
        return x[held.coordinate.astype(int)].set(z), log_head_jacobian + log_jacobian
    if isinstance(held, WideMap):
        z, log_jacobian = _through_rows(held, values[effects.scale], x[head], u[first:])
        return x[effects.coordinate].set(z), log_head_jacobian + log_jacobian
    sigma, owners = values[effects.scale], np.repeat(range(count), np.diff(effects.link_start))
    links = pt.zeros((count, structure.size))[owners, effects.link_source]
    links = links.set(values[effects.link_scale])[:, effects.coordinate]
    coupling = sp.csr_array(held.coupling[::-1], shape=(count, count)).toarray()
    batch = np.arange(count) // BATCH
    coupling += np.matmul(held.loadings[1], held.loadings[0].T, dtype=float) * (
        batch[:, None] > batch
    )
    deviation = x[head] - held.head_centre
    places, powers, shares = held.following
    boost = 1 / (1 + pt.dot(pt.expm1(powers * deviation[places]), shares.reshape(-1, count)))
    # The pull on each effect is `pull` less `coupled @ z`.
    pull = held.pull + coupling @ held.centre
    pull = boost * (pull - pt.dot(deviation[: len(held.head_coupling)], held.head_coupling))
    coupled = boost[:, None] * (held.weight[:, None] * links + coupling @ (pt.diag(sigma) + links))
    precision = held.prior_precision + sigma**2 * held.weight * boost
    right = sigma * pull + held.prior_precision * held.prior_mean + precision**0.5 * u[first:]
    z = pt.linalg.solve_triangular(pt.diag(precision) + sigma[:, None] * coupled, right, lower=True)
    return x[effects.coordinate].set(z), log_head_jacobian - pt.log(precision).sum() / 2


def _through_rows(held: WideMap, sigma: Variable, head: Variable, u: Variable) -> tuple:
    deviation, identity = head - held.head_centre, np.eye(len(held.residuals))
    boost = pt.exp(pt.dot(held.rates, deviation))
    scaled = boost * sigma * held.root.T
    residuals = boost * (held.residuals - pt.dot(deviation, held.coupling))
    factor, solve = pt.linalg.cholesky(identity + scaled @ scaled.T), pt.linalg.solve
    white = solve(factor, residuals) - solve(factor + identity, scaled @ u)
    w = u + solve(factor.T, white) @ scaled
    log_jacobian = np.log(held.prior_sd).sum() - pt.log(pt.diagonal(factor)).sum()
    return held.prior_mean + held.prior_sd * w, log_jacobian


def _sparse_field(held: FieldMap, values: Variable, x: Variable) -> tuple:
    """The arguments of `_coloured`, if the factor drops no entries."""
    own, size, entries = held.assembly, len(held.anchor), len(held.column)
    deviation = x[own.coupled] - own.centre
    factors = values[own.source] * pt.exp(pt.dot(own.rates, deviation))
    shape = len(own.pairs), entries + (len(held.sums) + 1) * size
    numbers = pt.dot(
        factors[own.pairs[:, 0]] * factors[own.pairs[:, 1]],
        sp.csr_array(own.terms[::-1], shape=shape).toarray(),
    )
    rows = np.repeat(range(size), np.diff(held.start).astype(int))
    upper = pt.zeros((size, size))[rows, held.column].set(numbers[:entries])
    slope = numbers[-size:] - factors[own.own_factor] * pt.dot(deviation, own.coupling)
    return upper + pt.triu(upper, 1).T, held.sums, held.anchor, slope


def _dense_field(held: DenseMap, values: Variable, x: Variable) -> tuple:
    deviation = x[held.coupled] - held.centre
    size, boost = len(held.pull), pt.exp(pt.dot(deviation, held.rates))
    lifting, prior = (
        pt.zeros((size, size + 1))[row.astype(int), column.astype(int)].inc(
            weight * values[factor.astype(int)]
        )
        for row, column, factor, weight in (held.lifting, held.prior)
    )
    lifting, prior = boost[:, None] * lifting[:, :size], prior + held.fixed_precision
    slope = lifting.T @ (boost * (held.pull - pt.dot(deviation, held.coupling))) - prior[:, size]
    return prior[:, :size] + lifting.T @ held.weights @ lifting, (), 0.0, slope


def _coloured(u: Variable, precision: Variable, sums: Any, anchor: Any, slope: Variable) -> tuple:
    """A draw from the Gaussian with this slope at the anchor, and the log Jacobian from u."""
    factor = pt.linalg.cholesky(precision)
    root, log_jacobian = pt.linalg.inv(factor).T, -pt.log(pt.diagonal(factor)).sum()
    for row in sums:
        stretch = pt.sqrt(1 + pt.sum((q := pt.dot(row, root)) ** 2))
        root -= pt.outer(root @ q, q) / (stretch * (1 + stretch))
        log_jacobian -= pt.log(stretch)
    return anchor + root @ (slope @ root + u), log_jacobian


def _values(posterior: Posterior, x: Variable) -> Variable:
    structure = posterior.layout.structure
    values = pt.ones(posterior.layout.mixing.shape[1])[: structure.size].set(x)
    for leaf, span in structure.leaves:
        values = values[span].set(_at(posterior, x, leaf.output).ravel())
    products = structure.products
    while len(products):  # all at once whose factors are ready
        must_wait = np.isin(products[:, 1:], products[:, 0]).any(axis=1)
        (result, left, right), products = products[~must_wait].T, products[must_wait]
        values = values[result].set(values[left] * values[right])
    return values


def _at(posterior: Posterior, x: Variable, output: Variable) -> Variable:
    """A graph over the sampled variables, as one over the flat coordinates `x`."""
    variables = posterior.coordinates.variables
    blocks = posterior.coordinates.blocks.values()
    parts = {variables[name]: x[span].reshape(shape) for name, span, shape in blocks}
    return graph_replace(output, parts, strict=False)
