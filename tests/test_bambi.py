"""Bambi's models are taken whole and unchanged."""

import bambi
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from bambi.defaults.families import BUILTIN_FAMILIES

from pymc_biwls import BIWLSMetropolis, explain, sample
from pymc_biwls.benchmark import compare
from tests.checks import assert_read_exactly, families

_rng = np.random.default_rng(0)
DATA = pd.DataFrame(
    {
        "x": _rng.standard_normal(80),
        "g": np.repeat(list("abcdefgh"), 10),
        "binary": _rng.integers(0, 2, 80),
        "count": _rng.poisson(2, 80),
        "share": _rng.beta(3, 3, 80),
        "grade": pd.Categorical(_rng.integers(0, 4, 80), ordered=True),
    }
)


@pytest.mark.filterwarnings("ignore:The intercept is omitted")
@pytest.mark.parametrize(
    ("formula", "family", "link", "expected"),
    [
        ("binary ~ x + (x|g)", "bernoulli", "logit", "Bernoulli"),
        ("binary ~ x + g", "bernoulli", "probit", "Bernoulli"),
        ("binary ~ x", "bernoulli", "cloglog", "Bernoulli"),
        ("count ~ x + offset(share)", "negativebinomial", "log", "NegativeBinomial"),
        ("share ~ bs(x, df=4)", "gaussian", "identity", "Normal"),
        ("share ~ x", "gamma", "log", "Gamma"),
        ("share ~ x", "beta", "logit", "Beta"),
        ("grade ~ x", "categorical", "softmax", "Categorical"),
        ("grade ~ x", "cumulative", "logit", "Ordinal"),
    ],
)
def test_read_exactly(formula, family, link, expected):
    model = bambi.Model(formula, DATA, family=family, link=link)
    model.build()
    posterior = assert_read_exactly(model.backend.model, spread=0.2)
    assert families(posterior) == [(expected, link)]
    assert not posterior.coordinates.given


OUTCOMES = {
    "share": "asymmetriclaplace beta exgaussian exponential gamma gaussian laplace lognormal t "
    "vonmises wald weibull",
    "count": "hurdle_gamma hurdle_lognormal hurdle_negativebinomial hurdle_poisson "
    "negativebinomial poisson zero_inflated_negativebinomial zero_inflated_poisson",
    "p(count, 12)": "beta_binomial binomial zero_inflated_binomial",
    "grade": "categorical cumulative sratio",
    "binary": "bernoulli",
}
OUTCOME_OF = {family: outcome for outcome, names in OUTCOMES.items() for family in names.split()}


FAMILIES = sorted(x for x in BUILTIN_FAMILIES if "multinomial" not in x)


@pytest.mark.filterwarnings("ignore:The intercept is omitted")
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_for_one_outcome_is_read_row_by_row(family):
    model = bambi.Model(f"{OUTCOME_OF[family]} ~ x + (1|g)", DATA, family=family)
    assert (found := explain(model)).variables["taken"].all() and not found.notes


@pytest.mark.filterwarnings("ignore:The intercept is omitted")
@pytest.mark.parametrize(  # each compiles for seconds
    "family",
    [pytest.param(x, marks=[pytest.mark.long] * (k % 3 > 0)) for k, x in enumerate(FAMILIES)],
)
def test_every_family_for_one_outcome_has_its_density(family):
    model = bambi.Model(f"{OUTCOME_OF[family]} ~ x + (1|g)", DATA, family=family)
    model.build()
    assert_read_exactly(model.backend.model, spread=0.02)


def test_fit_and_predict():
    model = bambi.Model("binary ~ x + (1|g)", DATA, family="bernoulli")
    model.build()
    idata = model.fit(step=BIWLSMetropolis(model=model.backend.model), draws=300, random_seed=1)
    model.predict(idata)
    assert idata.posterior["p"].mean() == pytest.approx(DATA["binary"].mean(), abs=0.03)
    assert "substeps" in idata.sample_stats


@pytest.mark.parametrize("options", [{}, {"omit_offsets": False, "include_response_params": True}])
def test_sample_returns_what_fit_does(options, monkeypatch):
    monkeypatch.setattr("pymc_biwls.step.IDLE_WORK", 0)  # so that the draws too are the same
    data = DATA.assign(x=DATA["x"] + 50)
    first, second = (bambi.Model("count ~ x + (1|g)", data, family="poisson") for _ in range(2))
    options = {"draws": 200, "chains": 2, "cores": 1, "random_seed": 1, **options}
    ours = sample(model=first, **options)
    theirs = second.fit(step=BIWLSMetropolis(model=second), tune=0, **options)
    assert set(ours.children) == set(theirs.children)
    xr.testing.assert_allclose(ours.posterior.dataset, theirs.posterior.dataset)
    first.predict(ours)
    assert ours.posterior["mu"].mean() == pytest.approx(DATA["count"].mean(), abs=0.1)


def test_the_model_inside_is_not_sampled_in_silence():
    model = bambi.Model("binary ~ x", DATA, family="bernoulli")
    model.build()
    with pytest.warns(UserWarning, match="Pass the Bambi model itself"):
        sample(20, model=model.backend.model, quiet=True)


def test_explain_and_compare():
    model = bambi.Model("binary ~ x", DATA, family="bernoulli")
    assert explain(model).variables["taken"].all()
    assert compare(model, ["sample", "biwls"], seeds=[1])["status"].tolist() == ["ok", "ok"]
