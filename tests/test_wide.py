"""Linear models whose coefficients can take up all the noise."""

import numpy as np
import pymc as pm
import pytest

from pymc_biwls import BIWLSMetropolis
from pymc_biwls.density.density import Density
from pymc_biwls.geometry.curvature import Curvature
from pymc_biwls.geometry.whitening import Whitened
from pymc_biwls.geometry.wide_fitting import fit_wide
from pymc_biwls.geometry.wide_transport import WideMap
from tests.checks import assert_distribution, exact_summary, through_sample
from tests.test_curves import wide_term


def factored_through_the_rows(posterior):
    (mode,), curvature = posterior.modes, Curvature(Density(posterior.layout, {}))
    held = fit_wide(curvature, mode.metric, mode.coordinates + np.array([[1], [0]]))
    assert isinstance(held, WideMap)
    return mode.metric._replace(conditionals=held)


def test_u_is_standard_at_any_scales_and_noise():
    rng = np.random.default_rng(0)
    with pm.Model():
        mean = pm.Normal("a", 2, 3) + wide_term(20, 250)
        pm.Normal("y", mean, pm.HalfNormal("noise"), observed=rng.normal(size=20))
        posterior = BIWLSMetropolis().posterior
    whitened = Whitened(Density(posterior.layout, {}), factored_through_the_rows(posterior))
    structure = posterior.layout.structure
    effects = slice(-len(structure.effects.coordinate), None)
    for log_noise in (1, -3, -7):
        start = whitened.at(rng.standard_normal(structure.size)).coordinates
        start[structure.blocks["noise"].span] = log_noise
        u = whitened.through(start).u
        u[effects] = rng.standard_normal(251)
        point = whitened.at(u)
        np.testing.assert_allclose(point.gradient[effects], -u[effects], atol=1e-5)
        np.testing.assert_allclose(whitened.through(point.coordinates).u, u, atol=1e-6)


@pytest.mark.parametrize("columns", [40, 250])
def test_the_noise_has_its_long_tail_towards_zero(columns):
    rng, rows, scale = np.random.default_rng(0), 30, 3 * columns**-0.5
    X = rng.standard_normal((rows, columns))
    X -= X.mean(axis=0)  # so that the intercept's sd goes as the noise
    y = 3 + X @ rng.normal(0, scale, columns) + rng.normal(0, 0.3, rows)
    with pm.Model() as model:
        mean = pm.Normal("a", 0, 10) + X @ pm.Normal("b", 0, scale, shape=columns)
        pm.Normal("y", mean, pm.HalfNormal("noise"), observed=y)
    grid, (values, vectors) = np.linspace(-14, 3, 2000), np.linalg.eigh(100 + scale**2 * X @ X.T)
    variances = values + np.exp(2 * grid)[:, None]
    height = -0.5 * (np.log(variances) + (y @ vectors) ** 2 / variances).sum(axis=1)
    answer = exact_summary(grid, height + grid - np.exp(2 * grid) / 2)
    assert_distribution(np.log(through_sample(model).posterior["noise"]), *answer)


def test_an_effect_that_no_row_holds():
    with pm.Model() as model:
        mean, noise = pm.Flat("mean"), pm.LogNormal("noise", 0, 0.5)
        pm.Normal("y", mean, noise, observed=[1.0])
        pm.Normal("next", mean, noise)
    assert_distribution(np.log(through_sample(model).posterior["noise"]), 0, 0.5)
