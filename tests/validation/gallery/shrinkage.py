"""Regressions with shrinkage priors."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_biwls.benchmark.data import load

from .columns import dummies, standardise


def crime_horseshoe():
    """Linear regression with a regularised horseshoe prior (MASS::UScrime)."""
    data = load("MASS", "UScrime")
    X = standardise(data.drop(columns="y"))
    rows, columns = X.shape
    with pm.Model() as model:
        a = pm.Normal("a", 0, 1)
        sigma = pm.HalfNormal("sigma", 1)
        tau = pm.HalfStudentT("tau", nu=2, sigma=5 / (columns - 5) * sigma / np.sqrt(rows))
        local = pm.HalfCauchy("local", 1, shape=columns)
        slab = pm.InverseGamma("slab", 2, 2)
        z = pm.Normal("z", 0, 1, shape=columns)
        scale = tau * local * pt.sqrt(slab / (slab + (tau * local) ** 2))
        b = pm.Deterministic("b", z * scale)
        pm.Normal("crime", a + X @ b, sigma, observed=standardise(np.log(data["y"])))
    return model


def birthweight_lasso():
    """Logistic regression with a Laplace prior of unknown scale (MASS::birthwt)."""
    data = load("MASS", "birthwt", drop=["bwt"]).astype({"race": str})
    X = standardise(dummies(data.drop(columns="low")))
    with pm.Model() as model:
        a = pm.StudentT("a", nu=3, mu=0, sigma=2.5)
        scale = pm.HalfCauchy("scale", 1)
        b = pm.Laplace("b", 0, scale, shape=X.shape[1])
        pm.Bernoulli("low", logit_p=a + X @ b, observed=data["low"])
    return model


def cars_r2d2():
    """Linear regression with an R2D2 prior on the explained variance (datasets::mtcars)."""
    data = load("datasets", "mtcars")
    X = standardise(data.drop(columns="mpg"))
    with pm.Model() as model:
        a = pm.Normal("a", 20, 10)
        sigma = pm.HalfNormal("sigma", 5)
        r2 = pm.Beta("r2", 2, 2)
        share = pm.Dirichlet("share", np.ones(X.shape[1]))
        z = pm.Normal("z", 0, 1, shape=X.shape[1])
        b = pm.Deterministic("b", z * sigma * pt.sqrt(share * r2 / (1 - r2)))
        pm.Normal("mpg", a + X @ b, sigma, observed=data["mpg"])
    return model
