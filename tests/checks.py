"""Assertions that many tests share. Sampling errors are judged in Monte Carlo errors."""

from functools import cache

import arviz_stats
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode
from pytensor.graph.replace import vectorize_graph
from scipy.special import logsumexp

import pymc_biwls
from pymc_biwls import BIWLSMetropolis
from pymc_biwls.density.density import Density
from pymc_biwls.evaluation import evaluate
from pymc_biwls.geometry.whitening import Whitened
from pymc_biwls.recognize import assembly

Z_LIMIT = 4.5  # about one false alarm in 150,000 comparisons
QUIET = {"progressbar": False, "compute_convergence_checks": False}
NUMPY = Mode(linker="py", optimizer="fast_compile").including("canonicalize", "stabilize")


class WrongExpectation(AssertionError):
    """The chains moved, and their draws come from another distribution."""


def through_pm_sample(model, draws=1000, proposal="auto", **kwargs):
    step = BIWLSMetropolis(model=model, proposal=proposal)
    options = {"chains": 2, "cores": 1, "random_seed": 1, **QUIET, **kwargs}
    return pm.sample(draws, step=step, model=model, **options)


def through_sample(model, draws=1000, **kwargs):
    options = {"chains": 2, "random_seed": 1, **QUIET, **kwargs}
    return pymc_biwls.sample(draws, model=model, **options)


MOSTLY_SAMPLE = [through_sample, pytest.param(through_pm_sample, marks=pytest.mark.long)]
"""Both interfaces, for tests that are too slow for the quick suite to run twice."""


def quick(names, *chosen):
    """As parameters, of which the quick suite runs the `chosen`."""
    return [pytest.param(x, marks=() if x in chosen else pytest.mark.long) for x in names]


def mean_and_error(values):
    """The mean of (chain, draw) values and its Monte Carlo standard error."""
    values = np.asarray(values, dtype=float)
    return values.mean(), arviz_stats.mcse(values, method="mean")


def assert_expectation(values, expected, slack=0.0):
    mean, error = mean_and_error(values)
    if not abs(mean - expected) < Z_LIMIT * error + slack:
        raise WrongExpectation(f"{mean} ± {error}, not {expected}")


def assert_distribution(draws, mean, sd, tails=None, least_ess=0.1):
    """Compare with exact figures, which may be rounded to about a thousandth of the sd."""
    draws = np.asarray(draws)
    assert arviz_stats.ess(draws) > least_ess * draws.size, "the chains mix too slowly"
    assert_expectation(draws, mean, slack=0.008 * sd)
    assert_expectation((draws - mean) ** 2, sd**2, slack=0.002 * sd**2)
    if tails is not None:
        assert_expectation(draws < tails[0], 0.025, slack=0.004)
        assert_expectation(draws > tails[1], 0.025, slack=0.004)


def exact_summary(grid, log_density):
    """Mean, sd and 2.5% tails of a density on an even grid."""
    weights = np.exp(log_density - log_density.max())
    weights /= weights.sum()
    mean = weights @ grid
    tails = np.interp([0.025, 0.975], np.cumsum(weights) - weights / 2, grid)
    return mean, np.sqrt(weights @ (grid - mean) ** 2), tails


@cache
def quadrature(build, name, fineness=1):
    """The summaries of "slope" and "log_a" in `build(name)`, from PyMC's log density on a grid."""
    model = build(name)
    slopes, logs = 260 * fineness + 1, 60 * fineness + 1
    axes = {"slope": np.linspace(-6, 7, slopes), "log_a": np.linspace(-2.6, 3.4, logs)}
    points = dict(zip(model.value_vars, pt.dvectors(2), strict=True))
    logp = vectorize_graph(pm.pytensorf.rewrite_pregrad(model.logp()), points)
    grids = np.meshgrid(*axes.values(), indexing="ij")
    (heights,) = evaluate([logp], dict(zip(points.values(), map(np.ravel, grids), strict=True)))
    heights = np.nan_to_num(heights, nan=-1e9, posinf=-1e9, neginf=-1e9).reshape(grids[0].shape)
    return {
        variable: exact_summary(grid, logsumexp(heights, axis=1 - axis))
        for axis, (variable, grid) in enumerate(axes.items())
    }


def assert_same_posterior(first, second):
    """Compare two arrays of (chain, draw, ...) in means and variances."""
    first, second = (np.asarray(x).reshape(*x.shape[:2], -1) for x in (first, second))
    for a, b in zip(np.moveaxis(first, -1, 0), np.moveaxis(second, -1, 0), strict=True):
        for power in (1, 2):
            (x, x_error), (y, y_error) = (mean_and_error((v - a.mean()) ** power) for v in (a, b))
            assert abs(x - y) < Z_LIMIT * np.hypot(x_error, y_error)


def assert_read_exactly(model, spread=0.7, vars=None):
    """The target is the model's log density up to a constant, and its gradient is right."""
    posterior = BIWLSMetropolis(vars, model=model).posterior
    coordinates, size = posterior.coordinates, posterior.layout.structure.size
    given = coordinates.given_values(posterior.initial_point)
    density = Density(posterior.layout, given)
    model_logp = model.compile_logp(mode=NUMPY)

    def flat_values(points):
        values = coordinates.to_values(points, given).values()
        return np.hstack([value.reshape(len(points), -1) for value in values])

    rng, differences = np.random.default_rng(0), []
    for x in posterior.modes[0].coordinates + spread * rng.standard_normal((3, size)):
        values = coordinates.to_values(x[None], given)
        point = posterior.initial_point | {name: value[0, ...] for name, value in values.items()}
        np.testing.assert_allclose(coordinates.from_point(point), x, atol=1e-7)
        steps = 1e-4 * np.eye(size)
        jacobian = (flat_values(x + steps) - flat_values(x - steps)) / 2e-4
        expected = model_logp(point) + np.linalg.slogdet(jacobian)[1]
        assert np.isfinite(expected)
        differences.append((density.at(x)[0] - expected, abs(expected)))
    differences, magnitudes = np.transpose(differences)
    assert np.ptp(differences) < 1e-6 * (1 + magnitudes.max())

    whitened = Whitened(density, posterior.modes[0].metric)
    u, direction = 0.5 * rng.standard_normal((2, size))
    rise = whitened.at(u + 1e-5 * direction).height - whitened.at(u - 1e-5 * direction).height
    slope = whitened.at(u).gradient @ direction
    np.testing.assert_allclose(slope, rise / 2e-5, rtol=1e-4, atol=1e-4)
    return posterior


def drop_other_terms(monkeypatch):
    priors = assembly.Priors
    monkeypatch.setattr(assembly, "Priors", lambda **parts: priors(**parts | {"other_terms": []}))


def families(posterior):
    return [(x.family.name, x.family.link) for x in posterior.layout.parts]


def logistic_model(X, y, sigma=5):
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, sigma, shape=X.shape[1])
        pm.Bernoulli("y", logit_p=pm.math.dot(X, beta), observed=y)
    return model


def logistic_data(rows=120, columns=3, seed=0):
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(rows), rng.standard_normal((rows, columns - 1))])
    return X, (rng.logistic(size=rows) < X @ rng.normal(0, 0.7, columns)).astype(int)
