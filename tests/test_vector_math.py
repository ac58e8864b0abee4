import numba
import numpy as np
import pytensor.tensor as pt
import pytest
import scipy.special

from pymc_biwls.native import vector_math
from pymc_biwls.native.scalar_code import jit_formula

POSITIVE = np.concatenate([np.logspace(-307, 307, 4001), np.linspace(0.01, 30, 3001)])
SPECIAL = [0.0, np.inf, -np.inf, np.nan, -1.0, 1.0]
SMALL = np.logspace(-300, 0, 601)

FUNCTIONS = {
    "exp": (np.exp, [*np.linspace(-707, 712, 20001), *SPECIAL, -1e300, 1e300]),
    "expm1": (np.expm1, [*np.linspace(-50, 50, 5001), *SMALL, *-SMALL, *SPECIAL]),
    "log": (np.log, [*POSITIVE, 5e-324, 1e-310, *SPECIAL]),
    "log1p": (np.log1p, [*POSITIVE, *-SMALL, *SPECIAL]),
    "log1p_unit": (np.log1p, [*SMALL, *np.linspace(0, 1, 1001)]),
    "erfcx_positive": (scipy.special.erfcx, [*POSITIVE, 0.0]),
    "erf": (scipy.special.erf, [*POSITIVE, *-POSITIVE, *SPECIAL]),
    "gammaln": (scipy.special.gammaln, POSITIVE[POSITIVE < 1e300]),
    "digamma": (scipy.special.digamma, POSITIVE[POSITIVE > 1e-300]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_agrees_with_numpy_over_the_whole_range(name):
    reference, x = FUNCTIONS[name]
    function = getattr(vector_math, name)
    found = numba.njit(lambda x: np.array([function(value) for value in x]))(np.array(x))
    with np.errstate(all="ignore"):
        expected = reference(x)
    near_a_root = 3e-14 if "gamma" in name else 0
    np.testing.assert_allclose(found, expected, rtol=3e-14, atol=near_a_root)


def test_incomplete_beta_agrees_with_scipy_in_both_tails_and_at_any_shape():
    rng = np.random.default_rng(0)
    a, b = np.exp(rng.uniform(-5, 8, (2, 50_000)))
    x = scipy.special.expit(np.log(a / b) + rng.standard_cauchy(len(a)))
    x[:4] = 0, 1, -1, np.nan
    function = jit_formula(lambda a, b, x: pt.betainc(a, b, x))
    each = numba.njit(lambda a, b, x: np.array([function(a[i], b[i], x[i]) for i in range(len(x))]))
    np.testing.assert_allclose(each(a, b, x), scipy.special.betainc(a, b, x), 1e-11, 1e-280)
