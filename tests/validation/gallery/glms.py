"""Generalised linear models and robust regressions."""

import numpy as np
import pandas as pd
import pymc as pm

from pymc_biwls.benchmark.data import load

from .columns import dummies, indicator, standardise


def prestige_interaction():
    """Linear regression with an intercept and a slope by category (carData::Prestige)."""
    data = load("carData", "Prestige")
    kind, kinds = pd.factorize(data["type"])
    with pm.Model(coords={"kind": kinds}) as model:
        a = pm.Normal("a", 50, 20, dims="kind")
        b_income = pm.Normal("b_income", 0, 10, dims="kind")
        b_education = pm.Normal("b_education", 0, 10)
        sigma = pm.Exponential("sigma", 0.1)
        mu = pm.Deterministic(
            "mu",
            a[kind]
            + b_income[kind] * standardise(np.log(data["income"]))
            + b_education * standardise(data["education"]),
        )
        pm.Normal("prestige", mu, sigma, observed=data["prestige"])
    return model


def wells_logistic():
    """Logistic regression with an interaction and Cauchy priors (carData::Wells)."""
    data = load("carData", "Wells")
    with pm.Model() as model:
        distance = pm.Data("distance", standardise(data["distance"]) / 2)
        arsenic = pm.Data("arsenic", standardise(data["arsenic"]) / 2)
        a = pm.Cauchy("a", 0, 10)
        b = pm.Cauchy("b", 0, 2.5, shape=3)
        p = pm.math.invlogit(a + b[0] * distance + b[1] * arsenic + b[2] * distance * arsenic)
        pm.Bernoulli("switch", p, observed=indicator(data["switch"] == "yes"))
    return model


def menarche_probit():
    """Binomial regression with a probit link (MASS::menarche)."""
    data = load("MASS", "menarche")
    with pm.Model() as model:
        a = pm.Normal("a", 0, 5)
        b = pm.Normal("b", 0, 5)
        p = pm.math.invprobit(a + b * (data["Age"].to_numpy() - 13))
        pm.Binomial("reached", n=data["Total"].to_numpy(), p=p, observed=data["Menarche"])
    return model


def insurance_poisson():
    """Poisson regression with an exposure (MASS::Insurance)."""
    data = load("MASS", "Insurance")
    X = dummies(data[["District", "Group", "Age"]].astype(str))
    with pm.Model() as model:
        a = pm.Normal("a", -2, 2)
        b = pm.Normal("b", 0, 1, shape=X.shape[1])
        rate = pm.math.exp(a + pm.math.dot(X, b))
        pm.Poisson("claims", rate * data["Holders"].to_numpy(), observed=data["Claims"])
    return model


def quine_negative_binomial():
    """Negative binomial regression (MASS::quine)."""
    data = load("MASS", "quine")
    X = dummies(data[["Eth", "Sex", "Age", "Lrn"]])
    with pm.Model() as model:
        a = pm.Normal("a", 2, 2)
        b = pm.Normal("b", 0, 1, shape=X.shape[1])
        alpha = pm.Exponential("alpha", 0.5)
        pm.NegativeBinomial("days", mu=pm.math.exp(a + X @ b), alpha=alpha, observed=data["Days"])
    return model


def trees_gamma():
    """Gamma regression with a log link and uncentred predictors (datasets::trees)."""
    data = load("datasets", "trees")
    X = np.log(data[["Girth", "Height"]].to_numpy())
    with pm.Model() as model:
        a = pm.Normal("a", 0, 10)
        b = pm.Normal("b", [2, 1], 1)
        shape = pm.LogNormal("shape", 3, 2)
        mu = pm.math.exp(a + X @ b)
        pm.Gamma("volume", alpha=shape, beta=shape / mu, observed=data["Volume"])
    return model


def gasoline_beta():
    """Beta regression whose precision has its own predictor (betareg::GasolineYield)."""
    data = load("betareg", "GasolineYield")
    X = standardise(data[["temp", "gravity", "pressure", "temp10"]])
    with pm.Model() as model:
        a = pm.Normal("a", 0, 2)
        b = pm.Normal("b", 0, 1, shape=4)
        g = pm.Normal("g", [4, 0], [2, 1])
        mu = pm.math.sigmoid(a + X @ b)
        phi = pm.math.exp(g[0] + g[1] * X[:, 0])
        pm.Beta("fraction", alpha=mu * phi, beta=(1 - mu) * phi, observed=data["yield"])
    return model


def stackloss_student():
    """Student t regression with unknown degrees of freedom (datasets::stackloss)."""
    data = load("datasets", "stackloss")
    X = standardise(data.drop(columns="stack.loss"))
    with pm.Model() as model:
        a = pm.Normal("a", 0, 50)
        b = pm.Normal("b", 0, 10, shape=3)
        sigma = pm.HalfCauchy("sigma", 5)
        nu = pm.Gamma("nu", 2, 0.1)
        pm.StudentT("loss", nu=nu, mu=a + X @ b, sigma=sigma, observed=data["stack.loss"])
    return model


def urine_quantile():
    """Regression for the 90th percentile with asymmetric Laplace errors (MASS::GAGurine)."""
    data = load("MASS", "GAGurine")
    age = standardise(data["Age"])
    with pm.Model() as model:
        b = pm.Normal("b", 0, 5, shape=3)
        sigma = pm.HalfNormal("sigma", 1)
        mu = b[0] + b[1] * age + b[2] * age**2
        pm.AsymmetricLaplace("log_gag", mu=mu, b=1 / sigma, q=0.9, observed=np.log(data["GAG"]))
    return model
