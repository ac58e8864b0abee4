"""Linear and generalised linear mixed models."""

import numpy as np
import pandas as pd
import pymc as pm

from pymc_biwls.benchmark.data import load

from .columns import indicator


def radon_centred():
    """Centred varying intercepts with a group-level predictor (HLMdiag::radon)."""
    data = load("HLMdiag", "radon")
    county, counties = pd.factorize(data["county"], sort=True)
    uranium = data.groupby("county")["uranium"].first().to_numpy()
    with pm.Model(coords={"county": counties}) as model:
        index = pm.Data("index", county)
        level = pm.Data("level", data["basement"].to_numpy(dtype=float))
        g = pm.Normal("g", 0, 10, shape=2)
        sigma_a = pm.Exponential("sigma_a", 1)
        a = pm.Normal("a", g[0] + g[1] * uranium, sigma_a, dims="county")
        b = pm.Normal("b", 0, 10)
        sigma = pm.Uniform("sigma", 0, 100)
        pm.Normal("log_radon", a[index] + b * level, sigma, observed=data["log.radon"])
    return model


def sleep_lkj():
    """Non-centred correlated intercepts and slopes with an LKJ prior (lme4::sleepstudy)."""
    data = load("lme4", "sleepstudy")
    subject, subjects = pd.factorize(data["Subject"])
    with pm.Model() as model:
        b = pm.Normal("b", [250, 0], [100, 20])
        chol, _, _ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.Exponential.dist(1 / 25))
        z = pm.Normal("z", 0, 1, shape=(2, len(subjects)))
        u = pm.Deterministic("u", (chol @ z).T)
        sigma = pm.HalfNormal("sigma", 50)
        mu = b[0] + u[subject, 0] + (b[1] + u[subject, 1]) * data["Days"].to_numpy()
        pm.Normal("reaction", mu, sigma, observed=data["Reaction"])
    return model


def herds_non_centred():
    """Binomial regression with non-centred varying intercepts (lme4::cbpp)."""
    data = load("lme4", "cbpp")
    herd, herds = pd.factorize(data["herd"])
    period, periods = pd.factorize(data["period"])
    with pm.Model(coords={"herd": herds, "period": periods}) as model:
        a = pm.Normal("a", 0, 2, dims="period")
        sigma = pm.Exponential("sigma", 1)
        z = pm.Normal("z", 0, 1, dims="herd")
        p = pm.Deterministic("p", pm.math.invlogit(a[period] + sigma * z[herd]))
        pm.Binomial("cases", n=data["size"].to_numpy(), p=p, observed=data["incidence"])
    return model


def epilepsy_poisson():
    """Poisson regression with patient and visit effects and gamma precisions (MASS::epil)."""
    data = load("MASS", "epil")
    patient, patients = pd.factorize(data["subject"])
    treated = indicator(data["trt"] != "placebo")
    X = np.column_stack([data["lbase"], treated, treated * data["lbase"], data["lage"], data["V4"]])
    with pm.Model() as model:
        a = pm.Normal("a", 0, tau=1e-4)
        b = pm.Normal("b", 0, tau=1e-4, shape=5)
        tau_patient = pm.Gamma("tau_patient", 1e-3, 1e-3)
        tau_visit = pm.Gamma("tau_visit", 1e-3, 1e-3)
        u = pm.Normal("u", 0, tau=tau_patient, shape=len(patients))
        v = pm.Normal("v", 0, tau=tau_visit, shape=len(data))
        rate = pm.math.exp(a + (X - X.mean(axis=0)) @ b + u[patient] + v)
        pm.Poisson("seizures", rate, observed=data["y"])
    return model


def penicillin_crossed():
    """Crossed effects that each sum to zero (lme4::Penicillin)."""
    data = load("lme4", "Penicillin")
    plate, plates = pd.factorize(data["plate"])
    batch, batches = pd.factorize(data["sample"])
    with pm.Model(coords={"plate": plates, "batch": batches}) as model:
        mean = pm.Normal("mean", 20, 10)
        sd_plate = pm.HalfNormal("sd_plate", 2)
        sd_batch = pm.HalfNormal("sd_batch", 2)
        u = pm.ZeroSumNormal("u", sigma=sd_plate, dims="plate")
        v = pm.ZeroSumNormal("v", sigma=sd_batch, dims="batch")
        sigma = pm.HalfNormal("sigma", 2)
        pm.Normal("diameter", mean + u[plate] + v[batch], sigma, observed=data["diameter"])
    return model
