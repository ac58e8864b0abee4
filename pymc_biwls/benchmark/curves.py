"""The benchmark's non-linear regressions, latent predictors, strata and wide designs."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

from pymc_biwls.benchmark.data import design_matrix, load
from pymc_biwls.benchmark.mixed import effects
from pymc_biwls.benchmark.regressions import Case

CURVES = "non-linear"


def _responses() -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    table = load("lme4", "VerbAgg")
    return table, pd.factorize(table["item"])[0], pd.factorize(table["id"])[0]


def item_response(guessing: bool = False) -> pm.Model:
    table, item, person = _responses()
    with pm.Model() as model:
        slope, level = pm.LogNormal("slope", 0, 0.5, shape=24), pm.Normal("level", 0, 2, shape=24)
        eta = slope[item] * (pm.Normal("ability", shape=316)[person] - level[item])
        floor = pm.Beta("floor", 2, 18, shape=24)[item] if guessing else 0
        pm.Bernoulli("y", floor + (1 - floor) * pm.math.sigmoid(eta), observed=table["r2"] == "Y")
    return model


def _graded_response() -> pm.Model:
    table, item, person = _responses()
    grade = table["resp"].map({"no": 0, "perhaps": 1, "yes": 2}).to_numpy(dtype=int)
    with pm.Model() as model:
        ordered, start = pm.distributions.transforms.ordered, np.tile([-1.0, 1.0], (24, 1))
        cuts = pm.Normal("cuts", 0, 3, shape=(24, 2), transform=ordered, initval=start)
        eta = pm.LogNormal("slope", 0, 0.5, shape=24)[item] * pm.Normal("trait", shape=316)[person]
        pm.OrderedLogistic("y", eta, cuts[item], observed=grade, compute_p=False)
    return model


def michaelis_menten() -> pm.Model:
    table = load("datasets", "Puromycin")
    state, x = pd.factorize(table["state"])[0], table["conc"].to_numpy()
    with pm.Model() as model:
        top, half = pm.Normal("top", 200, 100, shape=2), pm.LogNormal("half", -2.5, 1, shape=2)
        mean = top[state] * x / (half[state] + x)
        pm.Normal("y", mean, pm.HalfNormal("sigma", 20), observed=table["rate"])
    return model


def _by_group(name: str, centre: float, labels: pd.Series, centred: bool) -> pt.TensorVariable:
    index, levels = pd.factorize(labels)
    return (pm.Normal(f"{name}_mean", centre) + effects(name, len(levels), centred))[index]


def _growth(name: str, centred: bool = False) -> pm.Model:
    """Logistic curves whose heights, and for soybeans also timing and pace, vary by plant."""
    is_soy = name == "Soybean"
    table = load("nlme" if is_soy else "datasets", name)
    plant, time, size = ("Plot", "Time", "weight") if is_soy else ("Tree", "age", "circumference")
    t, y = (table[x].to_numpy() / table[x].mean() for x in (time, size))
    with pm.Model() as model:
        height = pt.exp(_by_group("height", 1, table[plant], centred))
        middle = _by_group("middle", 1, table[plant], centred) if is_soy else pm.Normal("middle", 1)
        pace = _by_group("pace", 1, table[plant], centred) if is_soy else pm.Normal("pace", 1)
        mean = height / (1 + pt.exp(pt.exp(pace) * (middle - t)))
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=y)
    return model


def _dose_response(centred: bool = False) -> pm.Model:
    table = load("datasets", "DNase")
    dose = table["conc"].to_numpy()
    with pm.Model() as model:
        low, high = pm.Normal("low", 0, 0.5), _by_group("high", 2, table["Run"], centred)
        half, hill = pt.exp(_by_group("half", 1, table["Run"], centred)), pm.LogNormal("hill")
        mean = low + (high - low) * dose**hill / (half**hill + dose**hill)
        pm.Normal("y", mean, pm.HalfNormal("sigma", 0.5), observed=table["density"])
    return model


def _theophylline(centred: bool = False) -> pm.Model:
    """One compartment, with absorption faster than elimination."""
    table = load("datasets", "Theoph")
    t, dose = table["Time"].to_numpy(), table["Dose"].to_numpy()
    with pm.Model() as model:
        out, gap, volume = (
            pt.exp(_by_group(name, centre, table["Subject"], centred))
            for name, centre in {"out": -2, "gap": 0, "volume": -1}.items()
        )
        mean = dose / volume * (1 + out / gap) * (pt.exp(-out * t) - pt.exp(-(out + gap) * t))
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=table["conc"])
    return model


def _media_mix(weeks: int = 200, channels: int = 3, lags: int = 8) -> pm.Model:
    """Simulated sales, from spending that carries over and then saturates."""
    rng = np.random.default_rng(0)
    spend = rng.gamma(0.7, 1, (weeks + lags - 1, channels))
    past = np.lib.stride_tricks.sliding_window_view(spend, lags, axis=0)[..., ::-1]
    season = np.sin(2 * np.pi * np.arange(weeks) / 52)
    carried = (past * np.linspace(0.2, 0.7, channels)[:, None] ** np.arange(lags)).sum(-1)
    sales = rng.normal(2 + 0.3 * season + (carried / (1 + carried)).sum(-1), 0.15)
    with pm.Model() as model:
        decay = pm.Beta("decay", 2, 2, shape=channels)
        stock = (past * decay[:, None] ** np.arange(lags)).sum(-1)
        response = stock / (pm.Gamma("half", 3, 2, shape=channels) + stock)
        mean = pm.Normal("base", 0, 5) + pm.Normal("season") * season
        mean += response @ pm.HalfNormal("gain", 2, shape=channels)
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=sales)
    return model


def missing_predictor() -> pm.Model:
    table = load("MASS", "Pima.tr2", keep_missing=True).dropna(subset=["bmi"])
    X, skin = design_matrix(table[["glu", "bmi", "age"]]), table["skin"]
    with pm.Model() as model:
        mean, observed = X @ pm.Normal("gamma", shape=4), (skin - skin.mean()) / skin.std()
        filled = pm.Normal("skin", mean, pm.HalfNormal("spread"), observed=observed)
        eta = X @ pm.Normal("beta", 0, 2, shape=4) + pm.Normal("slope") * filled
        pm.Bernoulli("y", logit_p=eta, observed=table["type"] == "Yes")
    return model


def _measurement_error(rows: int = 500, centred: bool = False) -> pm.Model:
    """Simulated counts, with a predictor that is measured twice."""
    rng = np.random.default_rng(0)
    truth, other = rng.standard_normal((2, rows))
    with pm.Model() as model:
        x = pm.Normal("centre") + effects("x", rows, centred)
        pm.Normal("measured", x, pm.HalfNormal("error"), observed=rng.normal(truth, 0.6, (2, rows)))
        eta = pm.Normal("a", 0, 2) + pm.Normal("b") * x + pm.Normal("c") * other
        pm.Poisson("y", pt.exp(eta), observed=rng.poisson(np.exp(0.5 * truth - 0.3 * other)))
    return model


def _travel_mode() -> pm.Model:
    """A conditional logit."""
    table = load("AER", "TravelMode")
    X = design_matrix(table[["mode", "wait", "vcost", "travel"]])[:, 1:]
    chosen = (table["choice"] == "yes").to_numpy().reshape(-1, 4).argmax(axis=1)
    with pm.Model() as model:
        utility = (X @ pm.Normal("beta", 0, 5, shape=X.shape[1])).reshape((-1, 4))
        pm.Potential("y", utility[np.arange(len(chosen)), chosen] - pt.logsumexp(utility, axis=1))
    return model


def wide_horseshoe(genes: int = 2000) -> pm.Model:
    """Whether a cell line is renal, from its most variable genes, under a regularised horseshoe."""
    table = load("ISLR", "NCI60")
    is_renal = table.pop("labs") == "RENAL"
    X = design_matrix(table[table.var().nlargest(genes).index])[:, 1:]
    with pm.Model() as model:
        scale = pm.HalfStudentT("scale", 2, 2 * 10 / (genes - 10) / np.sqrt(len(X)))
        local, slab = pm.HalfStudentT("local", 5, 1, shape=genes), pm.InverseGamma("slab", 2, 8)
        capped = local * pt.sqrt(slab / (slab + scale**2 * local**2))
        beta = pm.Normal("z", shape=genes) * scale * capped
        pm.Bernoulli("y", logit_p=pm.Normal("a", 0, 5) + X @ beta, observed=is_renal)
    return model


def _both_ways(build: Callable[..., pm.Model]) -> Case:
    return Case(CURVES, build, partial(build, centred=True))


CURVE_MODELS = {
    "item-response": Case(CURVES, item_response),
    "guessing": Case(CURVES, partial(item_response, guessing=True)),
    "graded-response": Case(CURVES, _graded_response),
    "michaelis-menten": Case(CURVES, michaelis_menten),
    "orange": _both_ways(partial(_growth, "Orange")),
    "soybean": _both_ways(partial(_growth, "Soybean")),
    "dose-response": _both_ways(_dose_response),
    "theophylline": _both_ways(_theophylline),
    "media-mix": Case(CURVES, _media_mix),
    "missing-predictor": Case(CURVES, missing_predictor),
    "measurement-error": _both_ways(_measurement_error),
    "travel-mode": Case(CURVES, _travel_mode),
    "wide-horseshoe": Case(CURVES, wide_horseshoe),
}
