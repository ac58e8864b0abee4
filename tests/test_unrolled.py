"""Small graphs that are written out number by number give what PyTensor gives."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from pymc_biwls.evaluation import evaluate
from pymc_biwls.native import user_code
from pymc_biwls.native.user_code import UserCode

MATRIX, TWICE = np.arange(12.0).reshape(2, 6) / 7, np.array([0, 2, 2, 5, 1, 0, 3])
GRAPHS = {
    "gathers": lambda x: pt.exp(x[TWICE])[::-2] * x.reshape((2, 3)).T[1, 0],
    "updates": lambda x: pt.ones(7)[TWICE[:6]].inc(x**2)[1:3].set(x[-1]),
    "joins": lambda x: pt.concatenate([x[:2].cumsum(), [0.3], pt.stack([x[3], x.min()])]) ** 2,
    "products": lambda x: pt.outer(MATRIX @ x, x) @ pt.tanh(x) + x @ x,
    "softmax": lambda x: pt.special.softmax(x.reshape((2, 3)), axis=1) * x.max() * (x > 0).sum(),
    "simplex": lambda x: pm.logp(pm.Dirichlet.dist(MATRIX[1]), pt.special.softmax(x)),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_values_and_slopes(name, monkeypatch):
    monkeypatch.setattr(user_code, "_by_pytensor", lambda *graph: pytest.fail("not written out"))
    x, rng = pt.vector(shape=(6,)), np.random.default_rng(0)
    graph, point = GRAPHS[name](x), rng.standard_normal(6)
    (expected,) = evaluate([graph], {x: point})
    graph = pt.specify_shape(graph, expected.shape) if graph.ndim else graph
    code, weights = UserCode(graph, {"x": x}, {}), rng.standard_normal(expected.size)
    value, slopes = np.zeros(expected.size), np.zeros(6)
    code.bind_value([point], value)()
    code.bind_pullback([point], weights, [slopes])()
    np.testing.assert_allclose(value, expected.ravel(), rtol=1e-12)
    (expected,) = evaluate([pt.grad(graph.ravel() @ weights, x)], {x: point})
    np.testing.assert_allclose(slopes, expected, rtol=1e-10, atol=1e-12)


def test_other_indices_get_other_code():
    x, point = pt.vector(shape=(6,)), np.arange(6.0)
    for index in (TWICE, TWICE[::-1]):
        UserCode(x[index], {"x": x}, {}).bind_value([point], value := np.zeros(7))()
        np.testing.assert_array_equal(value, index)
