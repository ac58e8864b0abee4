"""Measurement error and missing predictors."""

import numpy as np
import pymc as pm

from pymc_biwls.benchmark.data import load

from .columns import standardise


def divorce_measurement_error():
    """Divorce on marriage rate, both measured with known errors (simulated for 50 states)."""
    rng = np.random.default_rng(2)
    age = rng.standard_normal(50)
    true_marriage = rng.normal(-0.7 * age, 0.6)
    true_divorce = rng.normal(-0.55 * age + 0.15 * true_marriage, 0.6)
    divorce_se = rng.uniform(0.1, 1.2, 50)
    marriage_se = 0.6 * divorce_se
    marriage_seen = rng.normal(true_marriage, marriage_se)
    divorce_seen = rng.normal(true_divorce, divorce_se)
    with pm.Model() as model:
        a = pm.Normal("a", 0, 0.2)
        b_age = pm.Normal("b_age", 0, 0.5)
        b_marriage = pm.Normal("b_marriage", 0, 0.5)
        sigma = pm.Exponential("sigma", 1)
        marriage = pm.Normal("marriage", 0, 1, shape=50)
        divorce = pm.Normal("divorce", a + b_age * age + b_marriage * marriage, sigma)
        pm.Normal("marriage_seen", marriage, marriage_se, observed=marriage_seen)
        pm.Normal("divorce_seen", divorce, divorce_se, observed=divorce_seen)
    return model


def exposure_replicates():
    """Logistic regression on an exposure measured twice with unknown error (simulated)."""
    rng = np.random.default_rng(3)
    truth = rng.normal(0.5, 1, 200)
    readings = rng.normal(truth[:, None], 0.6, (200, 2))
    ill = rng.binomial(1, 1 / (1 + np.exp(1 - truth)))
    with pm.Model() as model:
        mean = pm.Normal("mean", 0, 2)
        spread = pm.HalfNormal("spread", 2)
        exposure = pm.Normal("exposure", mean, spread, shape=200)
        error = pm.HalfNormal("error", 1)
        pm.Normal("readings", exposure[:, None], error, observed=readings)
        a = pm.Normal("a", 0, 2.5)
        b = pm.Normal("b", 0, 2.5)
        pm.Bernoulli("ill", logit_p=a + b * exposure, observed=ill)
    return model


def airquality_imputed():
    """Temperature on ozone and sunlight, both partly missing and imputed (datasets::airquality)."""
    data = load("datasets", "airquality", keep_missing=True)
    wind = standardise(data["Wind"])
    ozone_seen = np.ma.masked_invalid(standardise(np.log(data["Ozone"])))
    solar_seen = np.ma.masked_invalid(standardise(data["Solar.R"]))
    with pm.Model() as model:
        mean_solar = pm.Normal("mean_solar", 0, 1)
        sd_solar = pm.Exponential("sd_solar", 1)
        solar = pm.Normal("solar", mean_solar, sd_solar, observed=solar_seen)
        g = pm.Normal("g", 0, 1, shape=2)
        sd_ozone = pm.Exponential("sd_ozone", 1)
        ozone = pm.Normal("ozone", g[0] + g[1] * wind, sd_ozone, observed=ozone_seen)
        a = pm.Normal("a", 0, 1)
        b = pm.Normal("b", 0, 1, shape=3)
        sigma = pm.Exponential("sigma", 1)
        mu = a + b[0] * ozone + b[1] * solar + b[2] * wind
        pm.Normal("temperature", mu, sigma, observed=standardise(data["Temp"]))
    return model
