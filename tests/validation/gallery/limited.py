"""Survival times, censored outcomes and outcomes with excess zeros."""

import numpy as np
import pymc as pm

from pymc_biwls.benchmark.data import load

from .columns import dummies, indicator, standardise


def veteran_weibull():
    """Weibull accelerated failure time model with right censoring (survival::veteran)."""
    data = load("survival", "veteran")
    X = standardise(dummies(data[["trt", "karno", "age", "celltype"]]))
    time = data["time"].to_numpy(dtype=float)
    upper = np.where(data["status"] == 1, np.inf, time)
    with pm.Model() as model:
        a = pm.Normal("a", 5, 2)
        b = pm.Normal("b", 0, 1, shape=X.shape[1])
        shape = pm.Gamma("shape", 2, 1)
        lifetime = pm.Weibull.dist(alpha=shape, beta=pm.math.exp(a + X @ b))
        pm.Censored("time", lifetime, lower=None, upper=upper, observed=time)
    return model


def mastectomy_piecewise_hazard():
    """Proportional hazards with a piecewise constant baseline (HSAUR::mastectomy)."""
    data = load("HSAUR", "mastectomy")
    starts = np.arange(0, data["time"].max(), 24)
    elapsed = data["time"].to_numpy()[:, None] - starts
    patient, interval = np.nonzero(elapsed > 0)
    elapsed = elapsed[patient, interval]
    died = indicator(data["event"])[patient] * (elapsed <= 24)
    metastasis = indicator(data["metastized"] == "yes")[patient]
    with pm.Model() as model:
        baseline = pm.Gamma("baseline", 1, 100, shape=len(starts))
        b = pm.Normal("b", 0, 2)
        hazard = baseline[interval] * pm.math.exp(b * metastasis)
        pm.Poisson("died", np.minimum(elapsed, 24) * hazard, observed=died)
    return model


def affairs_tobit():
    """Tobit regression censored at zero (AER::Affairs)."""
    data = load("AER", "Affairs")
    X = standardise(data[["age", "yearsmarried", "religiousness", "occupation", "rating"]])
    with pm.Model() as model:
        a = pm.Normal("a", 0, 10)
        b = pm.Normal("b", 0, 5, shape=5)
        sigma = pm.HalfNormal("sigma", 10)
        latent = pm.Normal.dist(a + X @ b, sigma)
        pm.Censored("affairs", latent, lower=0, upper=None, observed=data["affairs"].astype(float))
    return model


def articles_zero_inflated():
    """Zero-inflated Poisson regression with predictors in both parts (pscl::bioChemists)."""
    data = load("pscl", "bioChemists")
    X = standardise(dummies(data.drop(columns="art")))
    with pm.Model() as model:
        a = pm.Normal("a", 0, 2)
        b = pm.Normal("b", 0, 1, shape=X.shape[1])
        a_active = pm.Normal("a_active", 0, 1.5)
        b_active = pm.Normal("b_active", 0, 1)
        psi = pm.math.invlogit(a_active + b_active * standardise(data["ment"]))
        pm.ZeroInflatedPoisson("articles", psi=psi, mu=pm.math.exp(a + X @ b), observed=data["art"])
    return model


def hours_hurdle():
    """Hurdle log-normal regression (wooldridge::mroz)."""
    data = load("wooldridge", "mroz", keep_missing=True)
    X = standardise(data[["kidslt6", "age", "educ", "exper", "nwifeinc"]])
    with pm.Model() as model:
        a_works = pm.Normal("a_works", 0, 1.5)
        b_works = pm.Normal("b_works", 0, 1, shape=5)
        a = pm.Normal("a", 7, 2)
        b = pm.Normal("b", 0, 1, shape=5)
        sigma = pm.Exponential("sigma", 1)
        psi = pm.math.invlogit(a_works + X @ b_works)
        pm.HurdleLogNormal(
            "hours", psi=psi, mu=a + X @ b, sigma=sigma, observed=data["hours"].astype(float)
        )
    return model
