"""Each of PyMC's distributions, as a likelihood and as a prior, is read rightly or refused."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.distributions.distribution import support_point
from pytensor.tensor import exp, sigmoid

from tests.densities import compiled, interpreted, is_right_or_refused

SIZE = 5
X = np.linspace(-1, 1, SIZE)
EYE = np.eye(SIZE)
RING = (np.roll(EYE, 1, axis=0) + np.roll(EYE, -1, axis=0)).astype(int)
CUTS = np.array([-1.0, 1.0])


def classes(m):
    return pm.math.softmax(pt.stack([0 * m, m, -m], axis=1), axis=1)


def walk(**parameters):
    return {"init_dist": pm.Normal.dist(), "shape": SIZE, **parameters}


def joint_walk(m, **parameters):
    return {"mu": m, "init_dist": pm.MvNormal.dist(0 * X, EYE), "steps": 2, **parameters}


# The parameters of each, from a real vector `m` and a positive number `s`
PARAMETERS = {
    "AR": lambda m, s: walk(rho=m[:1], sigma=s),
    "AsymmetricLaplace": lambda m, s: {"mu": m, "b": s, "kappa": 2},
    "Bernoulli": lambda m, s: {"logit_p": m},
    "Beta": lambda m, s: {"alpha": 1 + exp(m), "beta": 1 + s},
    "BetaBinomial": lambda m, s: {"n": 5, "alpha": exp(m), "beta": s},
    "Binomial": lambda m, s: {"n": 5, "logit_p": m},
    "CAR": lambda m, s: {"mu": m, "W": RING, "alpha": 0.5, "tau": s},
    "Categorical": lambda m, s: {"p": classes(m)},
    "Cauchy": lambda m, s: {"alpha": m, "beta": s},
    "Censored": lambda m, s: {"dist": pm.Normal.dist(m, s), "lower": -1, "upper": None},
    "ChiSquared": lambda m, s: {"nu": 2 + exp(m)},
    "DiracDelta": lambda m, s: {"c": m},
    "Dirichlet": lambda m, s: {"a": 3 * s * classes(m)},
    "DirichletMultinomial": lambda m, s: {"n": 5, "a": s * classes(m)},
    "DiscreteUniform": lambda m, s: {"lower": -9, "upper": 9 + exp(m)},
    "DiscreteWeibull": lambda m, s: {"q": sigmoid(m), "beta": s},
    "EulerMaruyama": lambda m, s: walk(dt=0.1, sde_fn=lambda x, a: (-a * x, 1.0), sde_pars=[s]),
    "ExGaussian": lambda m, s: {"mu": m, "sigma": s, "nu": 1},
    "Exponential": lambda m, s: {"lam": exp(m)},
    "Flat": lambda m, s: {"shape": SIZE},
    "GARCH11": lambda m, s: {
        "omega": s,
        "alpha_1": sigmoid(m[0]) / 2,
        "beta_1": 0.2,
        "initial_vol": 1,
        "shape": SIZE,
    },
    "Gamma": lambda m, s: {"mu": exp(m), "sigma": s},
    "GaussianRandomWalk": lambda m, s: walk(mu=m[0], sigma=s),
    "Geometric": lambda m, s: {"p": sigmoid(m)},
    "Gumbel": lambda m, s: {"mu": m, "beta": s},
    "HalfCauchy": lambda m, s: {"beta": exp(m)},
    "HalfFlat": lambda m, s: {"shape": SIZE},
    "HalfNormal": lambda m, s: {"sigma": exp(m)},
    "HalfStudentT": lambda m, s: {"nu": 2 + s, "sigma": exp(m)},
    "HurdleGamma": lambda m, s: {"psi": sigmoid(m), "alpha": s, "beta": exp(m)},
    "HurdleLogNormal": lambda m, s: {"psi": 0.6, "mu": m, "sigma": s},
    "HurdleNegativeBinomial": lambda m, s: {"psi": 0.6, "mu": exp(m), "alpha": s},
    "HurdlePoisson": lambda m, s: {"psi": sigmoid(m), "mu": s},
    "HyperGeometric": lambda m, s: {"N": 20, "k": 8 + sigmoid(m), "n": 4},
    "ICAR": lambda m, s: {"W": RING, "sigma": s},
    "Interpolated": lambda m, s: {"x_points": X, "pdf_points": 2 - abs(X), "shape": SIZE},
    "InverseGamma": lambda m, s: {"alpha": 2 + s, "beta": exp(m)},
    "KroneckerNormal": lambda m, s: {"mu": m[:4], "covs": [np.eye(2)] * 2, "sigma": s},
    "Kumaraswamy": lambda m, s: {"a": exp(m), "b": s},
    "LKJCholeskyCov": lambda m, s: {
        "n": 2,
        "eta": 2,
        "sd_dist": pm.Exponential.dist(s),
        "compute_corr": False,
    },
    "LKJCorr": lambda m, s: {"n": 3, "eta": 2},
    "Laplace": lambda m, s: {"mu": m, "b": s},
    "LogNormal": lambda m, s: {"mu": m, "sigma": s},
    "Logistic": lambda m, s: {"mu": m, "s": s},
    "LogitNormal": lambda m, s: {"mu": m, "sigma": s},
    "MatrixNormal": lambda m, s: {"mu": pt.stack([m, m]), "rowcov": s * np.eye(2), "colcov": EYE},
    "Mixture": lambda m, s: {"w": [0.3, 0.7], "comp_dists": [pm.Normal.dist(x) for x in (m, -m)]},
    "Moyal": lambda m, s: {"mu": m, "sigma": s},
    "Multinomial": lambda m, s: {"n": 4, "p": classes(m)},
    "MvGaussianRandomWalk": lambda m, s: joint_walk(m, cov=s * EYE),
    "MvNormal": lambda m, s: {"mu": m, "cov": s * (EYE + 0.3)},
    "MvStudentT": lambda m, s: {"nu": 4, "mu": m, "scale": s * (EYE + 0.3)},
    "MvStudentTRandomWalk": lambda m, s: joint_walk(m, nu=4, scale=s * EYE),
    "NegativeBinomial": lambda m, s: {"n": s, "p": sigmoid(m)},
    "Normal": lambda m, s: {"mu": m, "sigma": s},
    "NormalMixture": lambda m, s: {"w": [0.3, 0.7], "mu": pt.stack([m, -m], axis=1), "sigma": s},
    "OrderedLogistic": lambda m, s: {"eta": m, "cutpoints": s * CUTS},
    "OrderedMultinomial": lambda m, s: {"eta": m, "cutpoints": s * CUTS, "n": 4},
    "OrderedProbit": lambda m, s: {"eta": m, "cutpoints": CUTS, "sigma": s},
    "Pareto": lambda m, s: {"alpha": 2 + exp(m), "m": 0.5},
    "Poisson": lambda m, s: {"mu": s * exp(m)},
    "PolyaGamma": lambda m, s: {"h": 1, "z": m},
    "RandomWalk": lambda m, s: walk(innovation_dist=pm.Laplace.dist(m[0], s)),
    "Rice": lambda m, s: {"nu": exp(m), "sigma": s},
    "SkewNormal": lambda m, s: {"mu": m, "sigma": s, "alpha": 2},
    "SkewStudentT": lambda m, s: {"a": 3, "b": 2 + s, "mu": m, "sigma": s},
    "StickBreakingWeights": lambda m, s: {"alpha": 1 + exp(m), "K": 2},
    "StudentT": lambda m, s: {"nu": 2 + s, "mu": m, "lam": s},
    "Triangular": lambda m, s: {"lower": -1, "c": pt.tanh(m), "upper": 1},
    "Truncated": lambda m, s: {"dist": pm.Logistic.dist(m, s), "lower": -1, "upper": 3},
    "TruncatedNormal": lambda m, s: {"mu": m, "sigma": s, "lower": -1},
    "Uniform": lambda m, s: {"lower": -9 * exp(m), "upper": 9 * s},
    "VonMises": lambda m, s: {"mu": 2 * pt.arctan(m), "kappa": s},
    "Wald": lambda m, s: {"mu": exp(m), "lam": s},
    "Weibull": lambda m, s: {"alpha": s, "beta": exp(m)},
    "Wishart": lambda m, s: {"nu": 4, "V": s * np.eye(2)},
    "ZeroInflatedBinomial": lambda m, s: {"psi": 0.6, "n": 5, "p": sigmoid(m)},
    "ZeroInflatedNegativeBinomial": lambda m, s: {"psi": sigmoid(m), "mu": exp(m), "alpha": s},
    "ZeroInflatedPoisson": lambda m, s: {"psi": sigmoid(m), "mu": s},
    "ZeroSumNormal": lambda m, s: {"sigma": s, "shape": SIZE},
}
BASES = {"Continuous", "Discrete", "Distribution", "SymbolicRandomVariable"}
ALIASES = {"DensityDist", "Lognormal", "WishartBartlett"}
OF_FUNCTIONS = {"CustomDist", "Simulator"}


def fixed(name):
    return PARAMETERS[name](pt.as_tensor(X / 2), pt.as_tensor(np.float64(1.2)))


def sampled(name):
    return PARAMETERS[name](pm.Normal("slope") * X, pm.Gamma("spread", 4, 4))


def as_likelihood(name):
    with pm.Model() as source:
        getattr(pm, name)("y", **fixed(name))
    typical = X if name == "EulerMaruyama" else support_point(source["y"]).eval(mode="FAST_COMPILE")
    with pm.Model() as model:
        getattr(pm, name)("y", **sampled(name), observed=typical)
    return model


def as_prior(name, parameters):
    with pm.Model() as model:
        value = getattr(pm, name)("b", **parameters(name)).ravel()[np.arange(12) % 3]
        pm.Normal("y", pm.Normal("a") + value * np.cos(np.arange(12)), observed=np.ones(12))
    return model


ROLES = {
    "likelihood": as_likelihood,
    "prior": lambda name: as_prior(name, fixed),
    "prior under others": lambda name: as_prior(name, sampled),
}


def test_none_is_left_out():
    assert set(pm.distributions.__all__) == set(PARAMETERS) | BASES | ALIASES | OF_FUNCTIONS


@pytest.mark.parametrize("read", [interpreted, pytest.param(compiled, marks=pytest.mark.long)])
@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("name", PARAMETERS)
def test_right_or_refused(name, role, read):
    is_right_or_refused(read, ROLES[role](name))


def test_simulator_is_refused():
    with pm.Model() as model:
        pm.Simulator("y", lambda rng, m, size: rng.normal(m, size=size), pm.Normal("m"), observed=X)
    assert not is_right_or_refused(interpreted, model)
