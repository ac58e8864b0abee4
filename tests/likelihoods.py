"""One small model of each family: a function of the predictor and of the observed values."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

_CUTS = np.array([-0.8, 0.2, 1.0])


def _classes(eta):
    return pm.math.softmax(pt.stack([0 * eta, eta, 0.5 - eta / 2], axis=-1), axis=-1)


def _gumbel_logp(value, location):
    return location - value - pt.exp(location - value)


# name: (family, link, distribution given the predictor `eta` and a positive parameter `a`)
LIKELIHOODS = {
    "logit": ("Bernoulli", "logit", lambda eta, a: (pm.Bernoulli, {"logit_p": eta})),
    "probit": ("Bernoulli", "probit", lambda eta, a: (pm.Bernoulli, {"p": pm.math.invprobit(eta)})),
    "cloglog": (
        "Binomial",
        "cloglog",
        lambda eta, a: (pm.Binomial, {"n": 3, "p": -pt.expm1(-pt.exp(eta - 1))}),
    ),
    "binomial": ("Binomial", "logit", lambda eta, a: (pm.Binomial, {"n": 4, "logit_p": eta})),
    "poisson": ("Poisson", "log", lambda eta, a: (pm.Poisson, {"mu": pt.exp(eta)})),
    "negative binomial": (
        "NegativeBinomial",
        "log",
        lambda eta, a: (pm.NegativeBinomial, {"mu": pt.exp(eta), "alpha": a}),
    ),
    "zero-inflated poisson": (
        "ZeroInflatedPoisson",
        "log",
        lambda eta, a: (pm.ZeroInflatedPoisson, {"psi": a / (a + 0.5), "mu": pt.exp(eta + 1)}),
    ),
    "zero-inflated negative binomial": (
        "ZeroInflatedNegativeBinomial",
        "log",
        lambda eta, a: (
            pm.ZeroInflatedNegativeBinomial,
            {"psi": 0.7, "mu": pt.exp(eta), "alpha": a},
        ),
    ),
    "normal": ("Normal", "identity", lambda eta, a: (pm.Normal, {"mu": eta, "tau": a})),
    "lognormal": ("LogNormal", "identity", lambda eta, a: (pm.LogNormal, {"mu": eta, "sigma": a})),
    "student t": (
        "StudentT",
        "identity",
        lambda eta, a: (pm.StudentT, {"nu": 4 * a, "mu": eta, "sigma": a}),
    ),
    "gamma": ("Gamma", "log", lambda eta, a: (pm.Gamma, {"alpha": a, "beta": a / pt.exp(eta)})),
    "exponential": ("Exponential", "log", lambda eta, a: (pm.Exponential, {"lam": pt.exp(-eta)})),
    "beta": ("Beta", "logit", lambda eta, a: (pm.Beta, {"mu": pt.sigmoid(eta / 2), "nu": 8 * a})),
    "categorical": (
        "Categorical",
        "softmax",
        lambda eta, a: (pm.Categorical, {"p": _classes(eta)}),
    ),
    "multinomial": (
        "Categorical",
        "softmax",
        lambda eta, a: (pm.Multinomial, {"n": 3, "p": _classes(eta)}),
    ),
    "ordered logistic": (
        "Ordinal",
        "logit",
        lambda eta, a: (pm.OrderedLogistic, {"eta": eta, "cutpoints": a * _CUTS}),
    ),
    "ordered probit": (
        "Ordinal",
        "probit",
        lambda eta, a: (pm.OrderedProbit, {"eta": eta, "cutpoints": a * _CUTS}),
    ),
    "weibull": (
        "WeibullBeta",
        "its own",
        lambda eta, a: (pm.Weibull, {"alpha": 2 * a, "beta": pt.exp(eta)}),
    ),
    "censored": (
        "Censored",
        "its own",
        lambda eta, a: (pm.Censored, {"dist": pm.Normal.dist(eta, a), "lower": 0, "upper": None}),
    ),
    "custom": (
        "CustomDist_y",
        "its own",
        lambda eta, a: (_custom, {"location": eta}),
    ),
}


def _custom(name, location, observed):
    def random(location, rng, size):
        return rng.gumbel(location, size=size)

    return pm.CustomDist(name, location, logp=_gumbel_logp, random=random, observed=observed)


def simulate(name, eta, a, seed):
    distribution, parameters = LIKELIHOODS[name][2](pt.as_tensor(eta), pt.as_tensor(np.float64(a)))
    if distribution is _custom:
        return np.random.default_rng(seed).gumbel(eta)
    return pm.draw(distribution.dist(**parameters), random_seed=seed, mode="FAST_COMPILE")


def small_model(name, rows=8):
    """One slope and one positive parameter: a skewed posterior that quadrature can check."""
    x = np.linspace(-0.5, 1.5, rows)
    with pm.Model() as model:
        slope, log_a = pm.Normal("slope", 0, 1.5), pm.Normal("log_a", 0, 0.5)
        distribution, parameters = LIKELIHOODS[name][2](slope * x + log_a / 3, pt.exp(log_a))
        observed = pm.Data("observed", simulate(name, 0.8 * x, 1.2, seed=0))
        distribution("y", **parameters, observed=observed)
    return model
