"""What cannot be sampled is refused in the user's terms, and the advice works when followed."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

from pymc_biwls import (
    BIWLSMetropolis,
    ImproperPosteriorError,
    InvalidDataError,
    UnsupportedModelError,
    explain,
)
from tests.checks import (
    QUIET,
    assert_distribution,
    assert_expectation,
    logistic_data,
    through_sample,
)

X, Y = logistic_data()


def scale():
    return pm.HalfNormal("scale")


def dummy_without_successes(prior, seed):
    design, y = logistic_data(seed=seed)
    dummy = np.arange(120) < 3 + seed
    pm.Bernoulli("y", logit_p=np.column_stack([design, dummy]) @ prior(4), observed=y * ~dummy)


def softmax_without_reference(prior, seed):
    p = pm.math.softmax(X @ prior((3, 3)), axis=1)
    pm.Categorical("y", p, observed=np.random.default_rng(seed).integers(3, size=120))


def separated(prior, seed):
    x = logistic_data(seed=seed)[0][:, 1]
    pm.Bernoulli("y", logit_p=pm.Normal("a") + prior(()) * x, observed=x > 0)


def only_successes(prior, seed):
    pm.Bernoulli("y", logit_p=prior(()), observed=np.ones(10 + seed))


def only_zeros(prior, seed):
    pm.Poisson("y", pt.exp(X @ prior(3)), observed=np.zeros(120))


@pytest.mark.parametrize(
    ("likelihood", "improper", "proper"),
    [
        (dummy_without_successes, pm.Flat, pm.Normal),
        (softmax_without_reference, pm.Flat, pm.Normal),
        (separated, pm.HalfFlat, pm.HalfNormal),
        (only_successes, pm.Flat, pm.Normal),
        (only_zeros, pm.Flat, pm.Normal),
    ],
)
def test_improper_posterior_and_its_mend(likelihood, improper, proper, fit):
    for seed in range(12):
        with pm.Model() as model:
            likelihood(lambda shape: improper("b", shape=shape), seed)
        with pytest.raises(ImproperPosteriorError, match=r"improper: b.* proper prior"):
            fit(model)
    with pm.Model() as model:
        likelihood(lambda shape: proper("b", sigma=3, shape=shape), 0)
    assert fit(model, 200).sample_stats["accepted"].mean() > 0.7


@pytest.mark.parametrize("value", [0.0, 3.0, 1e9])
def test_constant_outcome_and_its_mend(value, fit):
    def build(noise):
        with pm.Model() as model:
            pm.Normal("y", X @ pm.Flat("b", shape=3), noise(), observed=np.full(120, value))
        return model

    with pytest.raises(ImproperPosteriorError, match="exactly in 'y'.* fix the scale"):
        fit(build(scale))
    intercept = fit(build(lambda: 1.0)).posterior["b"][..., 0] - value
    assert_distribution(intercept, 0, np.linalg.inv(X.T @ X)[0, 0] ** 0.5)


def test_small_noise_on_a_large_mean_is_proper(fit):
    y = np.random.default_rng(0).normal(1e9, 1e-3, 20_000)
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mean"), scale(), observed=y)
    sd = np.std(y - 1e9)
    assert_distribution(fit(model).posterior["scale"], sd, sd / np.sqrt(40_000))


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        (lambda: pm.Data("counts", [2, 0.9, 3]), "0.9 in row 1 into 0"),
        (lambda: pt.as_tensor([2, 1, 2**31 + 5]).astype("int32"), "2147483653 in row 2 into -"),
    ],
)
def test_a_cast_that_changes_an_outcome(counts, message):
    with pm.Model():
        pm.Poisson("y", pt.exp(pm.Normal("a")), observed=counts())
        with pytest.raises(InvalidDataError, match=f"'y' needs integers.* {message}"):
            BIWLSMetropolis()


def test_leaving_a_variable_out_of_vars_works():
    with pm.Model():
        b, count = pm.Normal("b"), pm.Poisson("count", 2)
        pm.Normal("y", b + count, observed=[2.0, 3.0])
        with pytest.raises(UnsupportedModelError, match="'count' is discrete. Leave it out"):
            BIWLSMetropolis([b, count])
        idata = pm.sample(100, step=BIWLSMetropolis([b]), tune=50, cores=1, **QUIET)
    assert idata.posterior["count"].std() > 0


def test_one_set_of_a_product_of_coefficients_can_be_taken():
    with pm.Model():
        first, second = pm.Normal("first", shape=3), pm.Normal("second")
        pm.Bernoulli("y", logit_p=second * (X @ first), observed=Y)
        assert explain().variables["taken"].all()
        assert [value.name for value in BIWLSMetropolis([first]).vars] == ["first"]


def test_an_initval_mends_an_impossible_row():
    def build(initval):
        with pm.Model() as model:
            top = pm.LogNormal("top", initval=initval)
            pm.Uniform("y", 0, top, observed=[5.0, 800.0])
        return model

    with pytest.raises(InvalidDataError, match="'y' .* initval"):
        through_sample(build(None))
    assert through_sample(build(900.0), 200).posterior["top"].min() > 800


def test_an_index_mends_too_many_dense_coefficients():
    group = np.arange(3000) % 40 * 200

    def build(effects):
        with pm.Model() as model:
            pm.Normal(
                "y", effects(pm.Normal("b", shape=8100)), observed=np.ones(3000), sigma=75**0.5
            )
        return model

    with pytest.raises(UnsupportedModelError, match="'y' has 8,100 dense .* index"):
        through_sample(build(lambda b: (group[:, None] == np.arange(8100)) @ b))
    assert_distribution(
        through_sample(build(lambda b: b[group]), 200).posterior["b"][..., 0], 0.5, 0.5**0.5
    )


@pytest.mark.parametrize("data", [np.arange(120) % 3 > 0, np.full(120, 100, dtype="int8")])
def test_arithmetic_on_which_backends_disagree_and_its_mend(data):
    def build(convert):
        with pm.Model() as model:
            x = convert(pytensor.shared(data, "x"))
            pm.Normal("y", pm.Flat("b") * (x + x[::-1]), observed=1.0 * data + data[::-1])
        return model

    with pytest.raises(InvalidDataError, match=f"'y', arithmetic on 'x' .* {data.dtype}.*astype"):
        through_sample(build(lambda x: x))
    assert_expectation(through_sample(build(lambda x: x.astype(int))).posterior["b"], 1)
