"""Splines and regressions that are not linear in their parameters."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from scipy.interpolate import BSpline

from pymc_biwls.benchmark.data import load

from .columns import standardise


def motorcycle_spline():
    """Cubic B-spline whose weights follow a random walk (MASS::mcycle)."""
    data = load("MASS", "mcycle")
    time = data["times"].to_numpy()
    knots = np.pad(np.linspace(time.min(), time.max(), 15), 3, mode="edge")
    basis = BSpline.design_matrix(time, knots, 3).toarray()
    with pm.Model() as model:
        a = pm.Normal("a", 0, 1)
        tau = pm.HalfNormal("tau", 1)
        steps = pm.Normal("steps", 0, 1, shape=basis.shape[1])
        weights = pm.Deterministic("weights", tau * pt.cumsum(steps))
        sigma = pm.Exponential("sigma", 1)
        pm.Normal("acceleration", a + basis @ weights, sigma, observed=standardise(data["accel"]))
    return model


def puromycin_michaelis_menten():
    """Michaelis-Menten curves for two treatments (datasets::Puromycin)."""
    data = load("datasets", "Puromycin")
    state, states = pd.factorize(data["state"])
    concentration = data["conc"].to_numpy()
    with pm.Model(coords={"state": states}) as model:
        top = pm.Normal("top", 200, 50, dims="state")
        half = pm.HalfNormal("half", 0.5, dims="state")
        sigma = pm.HalfNormal("sigma", 20)
        mu = top[state] * concentration / (half[state] + concentration)
        pm.Normal("rate", mu, sigma, observed=data["rate"])
    return model


def orange_growth():
    """Logistic growth with an asymptote that varies by tree (datasets::Orange)."""
    data = load("datasets", "Orange")
    tree, trees = pd.factorize(data["Tree"])
    with pm.Model(coords={"tree": trees}) as model:
        mean = pm.Normal("mean", 200, 50)
        spread = pm.HalfNormal("spread", 50)
        asymptote = pm.Normal("asymptote", mean, spread, dims="tree")
        midpoint = pm.Normal("midpoint", 700, 200)
        scale = pm.LogNormal("scale", np.log(350), 0.5)
        sigma = pm.HalfNormal("sigma", 20)
        mu = asymptote[tree] / (1 + pm.math.exp((midpoint - data["age"].to_numpy()) / scale))
        pm.Normal("circumference", mu, sigma, observed=data["circumference"])
    return model


def theophylline_compartment():
    """One-compartment kinetics with absorption and clearance by subject (datasets::Theoph)."""
    data = load("datasets", "Theoph").query("Time > 0")
    subject, subjects = pd.factorize(data["Subject"])
    time, dose = data["Time"].to_numpy(), data["Dose"].to_numpy()
    with pm.Model(coords={"subject": subjects}) as model:
        ke = pm.LogNormal("ke", -2.5, 0.5)
        log_ka = pm.Normal("log_ka", 0.5, 0.5)
        log_cl = pm.Normal("log_cl", -3, 0.5)
        sd_ka = pm.HalfNormal("sd_ka", 0.5)
        sd_cl = pm.HalfNormal("sd_cl", 0.5)
        z_ka = pm.Normal("z_ka", dims="subject")
        z_cl = pm.Normal("z_cl", dims="subject")
        ka = pm.math.exp(log_ka + sd_ka * z_ka)[subject]
        cl = pm.math.exp(log_cl + sd_cl * z_cl)[subject]
        decay = pm.math.exp(-ke * time) - pm.math.exp(-ka * time)
        sigma = pm.HalfNormal("sigma", 1)
        mu = dose * ke * ka / (cl * (ka - ke)) * decay
        pm.Normal("concentration", mu, sigma, observed=data["conc"])
    return model


def media_mix():
    """Media mix with adstock, saturation and a gain that follows a random walk (simulated)."""
    rng = np.random.default_rng(1)
    weeks, lags = 104, np.arange(8)
    spend = rng.gamma(2, 0.3, (weeks, 2)) * (rng.random((weeks, 2)) < 0.6)
    lagged = np.stack([np.pad(spend, ((lag, 0), (0, 0)))[:weeks] for lag in lags])
    angle = 2 * np.pi * np.arange(weeks) / 52
    season = np.column_stack([np.sin(angle), np.cos(angle)])

    def saturated_adstock(retention, steepness, exp):
        weights = retention ** lags[:, None]
        weights = weights / weights.sum(axis=0)
        fall = exp(-steepness * (weights[:, None, :] * lagged).sum(axis=0))
        return (1 - fall) / (1 + fall)

    true_media = saturated_adstock(np.array([0.6, 0.25]), np.array([3, 2]), np.exp) @ [1.2, 0.8]
    true_gain = np.exp(rng.normal(0, 0.04, weeks).cumsum())
    sales = rng.normal(2 + season @ [0.3, -0.2] + true_gain * true_media, 0.2)
    with pm.Model() as model:
        base = pm.Normal("base", 2, 1)
        b_season = pm.Normal("b_season", 0, 0.5, shape=2)
        retention = pm.Beta("retention", 2, 3, shape=2)
        steepness = pm.Gamma("steepness", 3, 1, shape=2)
        effect = pm.HalfNormal("effect", 1.5, shape=2)
        drift = pm.HalfNormal("drift", 0.05)
        steps = pm.Normal("steps", 0, 1, shape=weeks)
        gain = pm.Deterministic("gain", pm.math.exp(drift * steps.cumsum()))
        sigma = pm.HalfNormal("sigma", 0.5)
        media = saturated_adstock(retention, steepness, pm.math.exp) @ effect
        pm.Normal("sales", base + season @ b_season + gain * media, sigma, observed=sales)
    return model
