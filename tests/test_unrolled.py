"""Small graphs that are written out number by number give what PyTensor gives."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from pymc_biwls.evaluation import evaluate
from pymc_biwls.native import user_code
from pymc_biwls.native.elementwise import NotElementwise
from pymc_biwls.native.rowwise import one_row
from pymc_biwls.native.user_code import UserCode
from pymc_biwls.recognize.inspection import Inspector

MATRIX, TWICE = np.arange(12.0).reshape(2, 6) / 7, np.array([0, 2, 2, 5, 1, 0, 3])
GRAPHS = {
    "gathers": lambda x: pt.exp(x[TWICE])[::-2] * x.reshape((2, 3)).T[1, 0],
    "updates": lambda x: pt.ones(7)[TWICE[:6]].inc(x**2)[1:3].set(x[-1]),
    "joins": lambda x: pt.concatenate([x[:2].cumsum(), [0.3], pt.stack([x[3], x.min()])]) ** 2,
    "products": lambda x: pt.outer(MATRIX @ x, x) @ pt.tanh(x) + x @ x,
    "softmax": lambda x: pt.special.softmax(x.reshape((2, 3)), axis=1) * x.max() * (x > 0).sum(),
    "simplex": lambda x: pm.logp(pm.Dirichlet.dist(MATRIX[1]), pt.special.softmax(x)),
}


ordered = pm.distributions.transforms.ordered
BY_ROW = {
    "cut points": lambda x: pm.logp(pm.Normal.dist([0, 1, 2], 3), ordered.backward(x)).sum(),
    "joined rows": lambda x: pt.concatenate([x[:, ::-1], pt.exp(x).sum(1, keepdims=True)], axis=1),
    "rows with data": lambda x: x[:, 0] * np.arange(20.0) + x.max(axis=1),
}
ACROSS_ROWS = [
    lambda x: x.cumsum(axis=0),
    lambda x: x - x.mean(axis=0),
    lambda x: x[::-1] * x,
    lambda x: x[:, :3].T * x[:3],
    lambda x: x[:, :].set(x[:, 0]),
    lambda x: pt.concatenate([x, x])[:20],
]


@pytest.mark.parametrize("graph", ACROSS_ROWS)
def test_rows_that_meet_are_not_taken_apart(graph):
    x = pt.matrix(shape=(20, 20))
    with pytest.raises(NotElementwise):
        one_row([x], graph(x), 20)


@pytest.mark.parametrize("name", GRAPHS | BY_ROW)
def test_values_and_slopes(name, monkeypatch):
    monkeypatch.setattr(user_code, "_by_pytensor", lambda *graph: pytest.fail("not written out"))
    shape, rng = (20, 3) if name in BY_ROW else (6,), np.random.default_rng(0)
    x, point = pt.tensor(shape=shape), rng.standard_normal(shape)
    (graph,) = Inspector({x: point}).tidy([(GRAPHS | BY_ROW)[name](x)], {})
    (expected,) = evaluate([graph], {x: point})
    graph = pt.specify_shape(graph, expected.shape) if None in graph.type.shape else graph
    code, weights = UserCode(graph, {"x": x}, {}), rng.standard_normal(expected.size)
    value, slopes = np.zeros(expected.size), np.zeros(point.size)
    code.bind_value([point], value)()
    code.bind_pullback([point], weights, [slopes])()
    np.testing.assert_allclose(value, expected.ravel(), rtol=1e-12)
    (expected,) = evaluate([pt.grad(graph.ravel() @ weights, x)], {x: point})
    np.testing.assert_allclose(slopes, expected.ravel(), rtol=1e-10, atol=1e-12)


def test_other_indices_get_other_code():
    x, point = pt.vector(shape=(6,)), np.arange(6.0)
    for index in (TWICE, TWICE[::-1]):
        UserCode(x[index], {"x": x}, {}).bind_value([point], value := np.zeros(7))()
        np.testing.assert_array_equal(value, index)
