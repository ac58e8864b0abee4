"""Random regressions, with the families, wrappers, links, dtypes and indexing that people use."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.math import invprobit, sigmoid

ROWS, GROUPS, COLUMNS = 24, 4, 3

# Each set of inverse links starts with ordinary ones. The rest are close to those near zero.
TO_UNIT = [
    sigmoid,
    invprobit,
    lambda eta: 1 / (1 + pt.exp(-eta)),
    lambda eta: -pt.expm1(-pt.exp(eta)),
    lambda eta: (1 + pt.tanh(eta)) / 2,
    lambda eta: 1e-10 + (1 - 2e-10) * sigmoid(eta),
    lambda eta: pt.clip(sigmoid(eta), 1e-9, 1 - 1e-9),
    lambda eta: sigmoid(pt.clip(eta, -20, 20)),
    lambda eta: pt.maximum(invprobit(eta), 1e-12),
    lambda eta: pt.switch(eta < -15, sigmoid(-15.0), sigmoid(eta)),
    lambda eta: sigmoid(50 * pt.tanh(eta / 50)),
    lambda eta: 0.5 + pt.arctan(eta) / np.pi,
]
TO_POSITIVE = [
    pt.exp,
    lambda eta: (1 + np.arange(ROWS) % 3) * pt.exp(eta),
    lambda eta: 1 / pt.exp(-eta),
    lambda eta: 2**eta,
    lambda eta: pt.exp(eta) + 1e-11,
    lambda eta: pt.exp(pt.minimum(eta, 12)),
    lambda eta: pt.maximum(pt.exp(eta), 1e-8),
    lambda eta: pt.sqrt(pt.exp(2 * eta) + 1e-14),
    lambda eta: pt.exp(pt.logaddexp(eta, -25)),
    pt.softplus,
]
TO_REAL = [
    lambda eta: eta,
    lambda eta: 3 - 2 * eta,
    lambda eta: pt.log(pt.exp(eta)),
    lambda eta: pt.clip(eta, -40, 40),
    lambda eta: abs(eta + 30) - 30,
    lambda eta: pt.sign(eta + 30) * (eta + 30) - 30,
    lambda eta: pt.switch(eta > 25, 25 + (eta - 25) / 10, eta),
    lambda eta: pt.softplus(eta + 40) - 40,
]

PRIORS = [
    *[lambda name, shape: pm.Normal(name, 0.1, 2, shape=shape)] * 4,
    lambda name, shape: pm.StudentT(name, nu=3, sigma=2, shape=shape),
    lambda name, shape: pm.Cauchy(name, 0, 2.5, shape=shape),
    lambda name, shape: pm.Laplace(name, 0, 1, shape=shape),
    lambda name, shape: pm.Uniform(name, -2, 3, shape=shape),
    lambda name, shape: pm.HalfNormal(name, shape=shape),
    lambda name, shape: pm.LogNormal(name, -1, 0.5, shape=shape),
    lambda name, shape: pm.Normal(name, pm.Normal(name + "_mean"), _scale(name), shape=shape),
    lambda name, shape: pm.Normal(name, shape=shape) * _scale(name),
    lambda name, shape: pm.StudentT(name, nu=4, sigma=_scale(name), shape=shape),
]


def _scale(name):
    return pm.HalfNormal(name + "_scale")


class Builder:
    """Every choice comes from `rng`."""

    def __init__(self, rng):
        self.rng, self._names = rng, (f"v{number}" for number in range(1000))

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def link(self, options):
        return self.pick(options[:4] if self.rng.random() < 0.5 else options)

    def coefficients(self, *shape):
        return self.pick(PRIORS)(next(self._names), shape)

    def held(self, array):
        if self.rng.random() < 0.3:
            array = np.asfortranarray(array)
        return self.pick([pt.as_tensor, lambda x: pm.Data(next(self._names), x)])(array)

    def data(self, *shape):
        dtype = self.pick(["float64", "float64", "float32", "int64", "int8", "uint8", "bool"])
        if "float" in dtype:
            return self.held(self.rng.normal(0, 0.5, shape).astype(dtype))
        return self.held(self.rng.integers(0, 2 if dtype == "bool" else 3, shape).astype(dtype))

    def index(self):
        index = self.rng.integers(GROUPS, size=ROWS)
        index = self.pick([index, index - GROUPS, index.astype("uint8"), index.astype("int32")])
        return self.held(index)

    def column(self):
        """Data, or arithmetic on data whose result depends on their dtype."""
        x = self.data(ROWS)
        return self.pick(
            [
                lambda: x,
                lambda: x * self.data(ROWS),
                lambda: x + self.data(ROWS),
                lambda: (self.data(ROWS, COLUMNS) * self.data(COLUMNS)).sum(axis=1) / 3,
                lambda: self.data(ROWS, COLUMNS).mean(axis=1),
                lambda: x > 0.5,
                lambda: (x + 1) // 2,
                lambda: x[::-1],
                lambda: pt.log(3 + x),
            ]
        )()

    def term(self):
        b, groups = self.coefficients, lambda: self.coefficients(GROUPS)
        return self.pick(
            [
                lambda: b() * self.column(),
                lambda: self.data(ROWS, COLUMNS) @ b(COLUMNS),
                lambda: (self.data(ROWS, COLUMNS) * b(COLUMNS)).sum(axis=1),
                lambda: pt.dot(b(COLUMNS)[::-1], self.data(COLUMNS, ROWS)),
                lambda: groups()[self.index()],
                lambda: groups()[self.index()] * self.column(),
                lambda: pt.take(groups(), self.index()),
                lambda: b(GROUPS, GROUPS)[self.index(), self.index()],
                lambda: pt.repeat(groups(), ROWS // GROUPS),
                lambda: pt.tile(groups(), ROWS // GROUPS),
                lambda: pt.set_subtensor(pt.zeros(GROUPS)[1:], b(COLUMNS))[self.index()],
                lambda: pt.inc_subtensor(pt.zeros(ROWS)[self.index()], b()) / 6,
                lambda: groups().cumsum()[self.index()] / 2,
                lambda: pt.switch(self.data(ROWS) > 0, b(), b() * self.column()),
                lambda: pt.concatenate([b() * self.data(10), b() * self.data(ROWS - 10)]),
                lambda: (groups()[:, None] * self.data(GROUPS, ROWS // GROUPS)).T.ravel(),
                lambda: pm.ZeroSumNormal(next(self._names), shape=GROUPS)[self.index()],
            ]
        )()

    def predictor(self):
        terms = [self.term() for _ in range(self.rng.integers(1, 4))]
        return sum(terms[1:], terms[0]) / 2 + self.pick([self.coefficients, lambda: 0.25])()

    def dispersion(self):
        name = next(self._names)
        return self.pick(
            [
                lambda: 1.5,
                lambda: pm.HalfNormal(name, 2),
                lambda: pm.Gamma(name, 3, 2),
                lambda: pt.sqrt(pm.HalfNormal(name) ** 2 + 1e-12),
                lambda: 1 + pm.Exponential(name, 1),
                lambda: pt.exp(self.term() / 3),
            ]
        )()

    def family(self):
        """A distribution, its parameters and possible outcomes."""
        rng, eta, a = self.rng, self.predictor(), self.dispersion
        unit, positive, real = (
            lambda links=links: self.link(links)(eta) for links in (TO_UNIT, TO_POSITIVE, TO_REAL)
        )
        counts, sizes = rng.integers(0, 5, ROWS), rng.uniform(0.2, 4, ROWS)
        cuts = np.array([-1.0, 0.0, 1.5])
        return self.pick(
            [
                lambda: (pm.Bernoulli, {"p": unit()}, counts % 2),
                lambda: (pm.Bernoulli, {"logit_p": real()}, counts % 2 == 0),
                lambda: (pm.Binomial, {"n": 4 + counts % 2, "p": unit()}, counts),
                lambda: (pm.Poisson, {"mu": positive()}, counts),
                lambda: (pm.NegativeBinomial, {"mu": positive(), "alpha": a()}, counts),
                lambda: (pm.Geometric, {"p": unit()}, counts + 1),
                lambda: (pm.ZeroInflatedPoisson, {"psi": 0.7, "mu": positive()}, counts),
                lambda: (pm.HurdlePoisson, {"psi": unit(), "mu": a()}, counts),
                lambda: (pm.Normal, {"mu": real(), "sigma": a()}, sizes),
                lambda: (pm.Normal, {"mu": real(), "tau": a()}, counts),
                lambda: (pm.StudentT, {"nu": 3 + a(), "mu": real(), "sigma": a()}, sizes),
                lambda: (pm.LogNormal, {"mu": real(), "sigma": a()}, sizes),
                lambda: (pm.Laplace, {"mu": real(), "b": a()}, sizes),
                lambda: (pm.Exponential, {"lam": positive()}, sizes),
                lambda: (pm.Gamma, {"alpha": a(), "beta": positive()}, sizes),
                lambda: (pm.Weibull, {"alpha": a(), "beta": positive()}, sizes),
                lambda: (pm.Beta, {"mu": unit(), "nu": 4 * a()}, sizes / 4.1),
                lambda: (pm.OrderedLogistic, {"eta": real(), "cutpoints": cuts}, counts % 4),
                lambda: (pm.OrderedProbit, {"eta": real(), "cutpoints": cuts}, counts % 4),
                lambda: (pm.Categorical, {"p": self._softmax(real())}, counts % 3),
                lambda: (pm.Categorical, {"p": self._cumulative(eta, cuts)}, counts % 4),
            ]
        )()

    def _softmax(self, eta):
        return pm.math.softmax(pt.stack([0 * eta, eta, self.term()], axis=1), axis=1)

    def _cumulative(self, eta, cuts):
        below = self.link(TO_UNIT)(cuts - eta[:, None])
        ends = pt.zeros((ROWS, 1)), pt.ones((ROWS, 1))
        return pt.diff(pt.concatenate([ends[0], below, ends[1]], axis=1), axis=1)

    def likelihood(self):
        distribution, parameters, y = self.family()
        wrapper = self.pick(["", "", "", "weighted", "censored", "truncated"])
        has_bounds = distribution.__name__ in WITH_BOUNDS
        if wrapper == "weighted":
            weights = self.rng.uniform(0.5, 2, ROWS)
            pm.Potential("y", weights * pm.logp(distribution.dist(**parameters), y))
        elif wrapper == "censored" and has_bounds:
            inner = distribution.dist(**parameters)
            pm.Censored("y", inner, lower=None, upper=3, observed=np.minimum(y, 3))
        elif wrapper == "truncated" and has_bounds:
            pm.Truncated("y", distribution.dist(**parameters), lower=None, upper=6, observed=y)
        else:
            distribution("y", **parameters, observed=y)


WITH_BOUNDS = {"Poisson", "NegativeBinomial", "Geometric", "Normal", "StudentT", "LogNormal"}
WITH_BOUNDS |= {"Laplace", "Exponential", "Gamma", "Weibull"}


def random_model(seed):
    with pm.Model() as model:
        Builder(np.random.default_rng(seed)).likelihood()
    return model
