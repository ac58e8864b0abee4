"""Exact draws of a model's parameters and of its outcomes "y", with Gaussian fields too."""

import numpy as np
import pymc as pm
from scipy.special import softmax

from tests.checks import NUMPY

_LOG_SCALES = np.linspace(-5, 2, 351)


def prior_draws(model, count, seed):
    """An array for each free variable, and then the outcomes.

    PyMC cannot draw from ICAR or under a Potential, and its CAR draws have the wrong covariance.
    """
    names = {rv: getattr(rv.owner.op, "name", "") for rv in model.free_RVs}
    field = next((rv for rv, name in names.items() if name in ("icar", "car")), None)
    if field is None and not model.potentials:
        return pm.draw([*model.free_RVs, model["y"]], count, random_seed=seed, mode="FAST_COMPILE")
    field, rng = model["x"] if field is None else field, np.random.default_rng(seed)
    others = [rv for rv in model.free_RVs if rv is not field]
    draws = dict(
        zip(others, pm.draw(others, count, random_seed=rng, mode="FAST_COMPILE"), strict=True)
    )
    gaussian = _gaussian(model, field)
    if model.potentials:  # which change the prior of the one scale that they hold
        scale = model["log_scale"]
        heights = [gaussian({"log_scale": x})[2] for x in _LOG_SCALES]
        draws[scale] = rng.choice(
            _LOG_SCALES, count, p=softmax(heights + pm.logp(scale, _LOG_SCALES).eval(mode=NUMPY))
        )
    conditionals = (gaussian({rv.name: draws[rv][k] for rv in others}) for k in range(count))
    draws[field] = np.array([rng.multivariate_normal(*found[:2]) for found in conditionals])
    options = {
        "random_seed": rng.integers(2**30),
        "mode": "FAST_COMPILE",
        "on_unused_input": "ignore",
    }
    outcomes = pm.compile(model.free_RVs, model["y"], **options)
    parameters = [draws[rv] for rv in model.free_RVs]
    return [*parameters, np.array([outcomes(*row) for row in zip(*parameters, strict=True)])]


def _gaussian(model, field):
    """From other variables' values to the field's mean, covariance and log normalising constant."""
    constraints = [rv for rv in model.observed_RVs if rv.name != "y"]
    log_density = model.logp([field, *model.potentials, *constraints])
    slope = pm.pytensorf.gradient(log_density, [model.rvs_to_values[field]])
    at = model.compile_fn(
        [log_density, slope], inputs=model.value_vars, mode=NUMPY, on_unused_input="ignore"
    )
    start, known = model.initial_point(), {}
    size = len(start[field.name])
    matter = {x.name for x in pm.inputvars(log_density)} - {field.name}

    def gaussian(values):
        point = start | {name: np.asarray(x) for name, x in values.items() if name in matter}
        if (key := str([point[name] for name in matter])) not in known:
            height, pull = at(point | {field.name: np.zeros(size)})
            covariance = np.linalg.inv(
                [pull - at(point | {field.name: x})[1] for x in np.eye(size)]
            )
            height += 0.5 * (pull @ covariance @ pull + np.linalg.slogdet(covariance)[1])
            known[key] = covariance @ pull, (covariance + covariance.T) / 2, height
        return known[key]

    return gaussian
