"""A softmax over more classes than are worth writing out."""

import numpy as np
import pymc as pm
import pytest

from pymc_biwls import BIWLSMetropolis
from pymc_biwls.density.density import Density
from pymc_biwls.matrices import dense
from tests.checks import assert_read_exactly


def softmax_model(classes, trials=1, groups=0, rows=300):
    rng = np.random.default_rng(0)
    X = rng.integers(-2, 3, (rows, 2))
    with pm.Model() as model:
        eta = X @ pm.Normal("beta", shape=(2, classes))
        if groups:
            eta += pm.Normal("effects", shape=(groups, classes))[np.arange(rows) % groups]
        y = rng.multinomial(trials, np.full(classes, 1 / classes), rows)
        if trials > 1:
            pm.Multinomial("y", trials, pm.math.softmax(eta, axis=1), observed=y)
        else:
            pm.Categorical("y", logit_p=eta, observed=y.argmax(axis=1))
    return model


@pytest.mark.parametrize("options", [{}, {"trials": 4}, {"groups": 8}, {"groups": 40}])
def test_the_density_and_its_curvature(options):
    layout = assert_read_exactly(softmax_model(6, **options)).layout
    density, size = Density(layout, {}), layout.structure.size
    point, direction = np.random.default_rng(1).normal(0, 0.5, (2, size))
    ahead, behind = (density.at(point + step * direction)[1] for step in (1e-5, -1e-5))
    mixing = dense(layout.mixing[:, :size])
    curvature = mixing.T @ dense(density.working_model([point]).gram) @ mixing + np.eye(size)
    np.testing.assert_allclose(curvature @ direction, (behind - ahead) / 2e-5, atol=1e-5)


def test_many_classes_need_no_graph_of_a_row(monkeypatch):
    monkeypatch.setattr("pymc_biwls.density.row_pass.row_loop", None)
    (part,) = BIWLSMetropolis(model=softmax_model(60)).posterior.layout.parts
    assert part.family.link == "softmax"
