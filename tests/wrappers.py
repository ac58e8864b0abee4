"""Censored, truncated and hurdle forms of each family, with its shape sampled."""

from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt

# Each takes a positive mean, or something like it, and a positive shape.
INNER = {
    "Poisson": lambda mu, a: pm.Poisson.dist(mu * a**0.25),
    "NegativeBinomial": lambda mu, a: pm.NegativeBinomial.dist(mu=mu, alpha=a),
    "Binomial": lambda mu, a: pm.Binomial.dist(8, mu / (mu + 3 + a)),
    "Geometric": lambda mu, a: pm.Geometric.dist(1 / (1 + mu * a**0.25)),
    "Normal": lambda mu, a: pm.Normal.dist(2 * pt.log(mu), a),
    "StudentT": lambda mu, a: pm.StudentT.dist(nu=2 * a, mu=2 * pt.log(mu), sigma=a),
    "Logistic": lambda mu, a: pm.Logistic.dist(2 * pt.log(mu), a / 2),
    "LogNormal": lambda mu, a: pm.LogNormal.dist(pt.log(mu), 1 / a),
    "Exponential": lambda mu, a: pm.Exponential.dist(a**0.25 / mu),
    "Gamma": lambda mu, a: pm.Gamma.dist(a, a / mu),
    "Weibull": lambda mu, a: pm.Weibull.dist(a, mu),
    "Beta": lambda mu, a: pm.Beta.dist(mu=mu / (mu + 3), nu=3 * a),
}


def _bounded(wrapper, name, mu, a):
    lower, upper = (0.2, 0.7) if name == "Beta" else (1, 4)
    return wrapper, {"dist": INNER[name](mu, a), "lower": lower, "upper": upper}


WRAPPED = {
    f"{wrapper.__name__} {name}": partial(_bounded, wrapper, name)
    for wrapper in (pm.Censored, pm.Truncated)
    for name in INNER
} | {
    "hurdle Poisson": lambda mu, a: (pm.HurdlePoisson, {"psi": a / (1 + a), "mu": mu}),
    "hurdle NegativeBinomial": lambda mu, a: (
        pm.HurdleNegativeBinomial,
        {"psi": 0.7, "mu": mu, "alpha": a},
    ),
    "hurdle Gamma": lambda mu, a: (pm.HurdleGamma, {"psi": 0.7, "alpha": a, "beta": a / mu}),
    "hurdle LogNormal": lambda mu, a: (
        pm.HurdleLogNormal,
        {"psi": 0.7, "mu": pt.log(mu), "sigma": 1 / a},
    ),
    "logaddexp": lambda mu, a: (pm.Poisson, {"mu": pt.exp(pt.logaddexp(pt.log(mu), pt.log(a)))}),
    "xlogy": lambda mu, a: (_by_xlogy, {"mu": mu + a}),
}


def _by_xlogy(name, mu, observed):
    pm.Potential(name, pt.special.xlogy(observed, mu) - mu)


def wrapped_model(name, rows=30):
    """One slope and the log of one shape, so that quadrature can check it."""
    x = np.linspace(0, 1.5, rows)
    distribution, parameters = WRAPPED[name](pt.exp(0.3 + 0.7 * x), pt.as_tensor(np.float64(2)))
    simulated = pm.Poisson if distribution is _by_xlogy else distribution
    y = pm.draw(simulated.dist(**parameters), random_seed=0, mode="FAST_COMPILE")
    with pm.Model() as model:
        slope, log_a = pm.Normal("slope", 0, 1), pm.Normal("log_a", 0.5, 0.5)
        distribution, parameters = WRAPPED[name](pt.exp(0.3 + slope * x), pt.exp(log_a))
        distribution("y", **parameters, observed=y)
    return model
