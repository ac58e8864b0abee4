"""Any prior enters the target exactly, and group effects are found in every form."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from pymc_biwls.native import routine
from pymc_biwls.recognize.reader import recognize
from tests.checks import assert_read_exactly, families, logistic_data, through_sample

X, Y = logistic_data(rows=60)
GROUP = np.arange(60) % 6
COVARIANCE = 0.5 * np.eye(3) + 0.5

PRIORS = {
    "mvnormal": lambda: pm.MvNormal("b", [0.5, 0, -1], COVARIANCE),
    "mvnormal by precision": lambda: pm.MvNormal("b", np.zeros(3), tau=COVARIANCE),
    "flat": lambda: pm.Flat("b", shape=3),
    "student t": lambda: pm.StudentT("b", nu=3, mu=0, sigma=2.5, shape=3),
    "cauchy": lambda: pm.Cauchy("b", 0, 2.5, shape=3),
    "laplace": lambda: pm.Laplace("b", 0, 0.5, shape=3),
    "uniform": lambda: pm.Uniform("b", -2, 3, shape=3),
    "positive": lambda: pm.HalfNormal("b", 2, shape=3),
    "truncated": lambda: pm.TruncatedNormal("b", 0, 1, lower=-0.5, shape=3),
    "ordered": lambda: pm.Normal("b", [-1, 0, 1], transform=pm.distributions.transforms.ordered),
    "zero sum": lambda: pm.ZeroSumNormal("b", 2, shape=3),
    "simplex": lambda: pm.Dirichlet("b", np.ones(3)) * pm.Normal("size"),
}


@pytest.mark.parametrize("name", PRIORS)
def test_prior(name):
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=X @ PRIORS[name](), observed=Y)
    assert families(assert_read_exactly(model)) == [("Bernoulli", "logit")]
    assert through_sample(model, 300).sample_stats["accepted"].mean() > 0.7


def tau():
    return pm.HalfNormal("tau")


def z(shape=6):
    return pm.Normal("z", shape=shape)


def factor():
    return pm.LKJCholeskyCov("factor", n=3, eta=2, sd_dist=pm.HalfNormal.dist(shape=3))[0]


def slopes(effects):
    return (effects[GROUP] * X).sum(axis=1)


def nested():
    outer = pm.Normal("outer", 0, pm.HalfNormal("outer_tau"), shape=3)
    return pm.Normal("inner", outer[np.arange(6) % 3], tau())[GROUP]


def hsgp():
    covariance = tau() ** 2 * pm.gp.cov.ExpQuad(1, pm.LogNormal("length"))
    return pm.gp.HSGP(m=[8], c=1.5, cov_func=covariance).prior("f", X[:, 1:2])


def random_walk():
    return pm.GaussianRandomWalk("u", sigma=tau(), init_dist=pm.Normal.dist(), shape=6)[GROUP]


# name: (how many effects the sampler should find, the term)
EFFECTS = {
    "centred": (6, lambda: pm.Normal("u", 0, tau(), shape=6)[GROUP]),
    "non-centred": (6, lambda: (tau() * z())[GROUP]),
    "scaled after the index": (6, lambda: z()[GROUP] * X[:, 1] * tau()),
    "hierarchical mean": (6, lambda: pm.Normal("u", pm.Normal("mu"), tau(), shape=6)[GROUP]),
    "precision": (6, lambda: pm.Normal("u", 0, tau=pm.Gamma("tau", 2, 2), shape=6)[GROUP]),
    "variance": (6, lambda: (pt.sqrt(pm.InverseGamma("variance", 3, 2)) * z())[GROUP]),
    "a group with no rows": (7, lambda: pm.Normal("u", 0, tau(), shape=7)[GROUP]),
    "per row": (60, lambda: pm.Normal("u", 0, tau(), shape=60)),
    "nested": (9, nested),
    "zero sum": (5, lambda: pm.ZeroSumNormal("u", tau(), shape=6)[GROUP]),
    "student t": (6, lambda: pm.StudentT("u", nu=4, mu=0, sigma=tau(), shape=6)[GROUP]),
    "correlated": (18, lambda: slopes((factor() @ z((3, 6))).T)),
    "correlated and centred": (
        18,
        lambda: slopes(pm.MvNormal("u", np.zeros(3), chol=factor(), shape=(6, 3))),
    ),
    "correlated, with the scales apart": (
        18,
        lambda: slopes(
            z((6, 3)) @ (pm.HalfNormal("tau", shape=(3, 1)) * pm.LKJCorr("c", n=3, eta=2)).T
        ),
    ),
    "random walk": (6, random_walk),
    "ridge": (3, lambda: X @ pm.Normal("u", 0, tau(), shape=3)),
    "horseshoe": (3, lambda: X @ (z(3) * pm.HalfCauchy("local", 1, shape=3) * tau())),
    "hsgp": (8, hsgp),
}


@pytest.mark.parametrize("name", ["centred", "non-centred", "scaled after the index", "ridge"])
@pytest.mark.parametrize(
    ("likelihood", "link"),
    [
        (lambda eta: pm.Bernoulli("y", logit_p=eta, observed=Y), "logit"),
        (lambda eta: pm.Poisson("y", pt.exp(eta), observed=Y), "log"),
        (lambda eta: pm.Gumbel("y", eta, pm.HalfNormal("s"), observed=Y), "its own"),
    ],
)
def test_effects_that_are_the_whole_predictor(name, likelihood, link):
    count, term = EFFECTS[name]
    with pm.Model() as model:
        likelihood(term())
    structure, likelihoods, _ = recognize(model).regression
    assert likelihoods[0].family.link == link
    assert len(structure.effects.coordinate) == count


@pytest.mark.parametrize("name", EFFECTS)
def test_effects(name):
    count, term = EFFECTS[name]
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=pm.Normal("a") + term(), observed=Y)
    posterior = assert_read_exactly(model, spread=0.4)
    assert families(posterior) == [("Bernoulli", "logit")]
    structure = posterior.layout.structure
    count += structure.fields is not None  # the intercept joins a field's factor
    assert abs(len(structure.effects.coordinate) - count) <= (name == "a group with no rows")
    assert through_sample(model, 300).sample_stats["accepted"].mean() > 0.7


def test_another_interpolated_prior_compiles_nothing():
    def model(points):
        x = np.linspace(-3, 4, points)
        with pm.Model() as model:
            b = pm.Interpolated("b", x, np.exp(-abs(x - 0.5)), shape=2)
            pm.Bernoulli("y", logit_p=np.array([[1, 0], [1, 1], [0, 2]]) @ b, observed=[1, 0, 1])
        return model

    assert_read_exactly(model(50))
    loaded = len(routine._loaded)
    assert_read_exactly(model(60))
    assert len(routine._loaded) == loaded
