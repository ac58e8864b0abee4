"""Each family's bound holds against 80-digit arithmetic, far into the tails, rounding included."""

import mpmath as mp
import numpy as np
import pytest
import scipy.sparse as sp

from pymc_biwls.density.design import Design
from pymc_biwls.density.row_formula import by_row
from pymc_biwls.families.base import SPELLINGS
from pymc_biwls.families.categorical import ORDINAL, SOFTMAX
from pymc_biwls.families.expansion import FLOOR, expansion, remainder_change, weight_pairs
from pymc_biwls.regression import Predictor

TAILS = {  # F and 1 - F
    "logit": lambda x: (1 / (1 + mp.exp(-x)), 1 / (1 + mp.exp(x))),
    "probit": lambda x: (mp.ncdf(x), mp.ncdf(-x)),
    "cloglog": lambda x: (-mp.expm1(-mp.exp(x)), mp.exp(-mp.exp(x))),
}


def binomial(link):
    def log_density(eta, y, trials=1):
        below, above = TAILS[link](eta)
        return y * mp.log(below) + (trials - y) * mp.log(above)

    return log_density


def ordinal(link):
    def log_density(upper, width, position, count):
        high, low = TAILS[link](upper), TAILS[link](upper - width)
        between = high[0] - low[0] if upper < 0 else low[1] - high[1]
        return count * mp.log({-1: high[0], 0: between, 1: high[1]}[int(position)])

    return log_density


def poisson(eta, y):
    return y * eta - mp.exp(eta)


def negative_binomial(eta, log_alpha, y):
    mean, alpha = mp.exp(eta), mp.exp(log_alpha)
    ratio = mp.loggamma(y + alpha) - mp.loggamma(alpha)
    return ratio + alpha * log_alpha + y * eta - (y + alpha) * mp.log(mean + alpha)


def zero_inflated(count):
    def log_density(logit_psi, *rest):
        psi, other = TAILS["logit"](logit_psi)
        return mp.log(psi * mp.exp(count(*rest)) + other * (rest[-1] == 0))

    return log_density


def student_t(mean, log_sigma, log_nu, y):
    nu, z = mp.exp(log_nu), (y - mean) / mp.exp(log_sigma)
    ratio = mp.loggamma((nu + 1) / 2) - mp.loggamma(nu / 2) - log_nu / 2
    return ratio - log_sigma - (nu + 1) / 2 * mp.log1p(z * z / nu)


def gamma(eta, log_shape, y, log_y):
    shape = mp.exp(log_shape)
    return shape * (log_shape - eta + log_y - y / mp.exp(eta)) - mp.loggamma(shape)


def beta(eta, log_kappa, log_y, log_not_y):
    a, b = (mp.exp(log_kappa) * share for share in TAILS["logit"](eta))
    return a * log_y + b * log_not_y - mp.loggamma(a) - mp.loggamma(b) + mp.loggamma(a + b)


def softmax(*arguments):
    etas, counts = arguments[:3], arguments[3:]
    return mp.fdot(etas, counts) - sum(counts) * mp.log(sum(map(mp.exp, etas)))


def spread(rng, size, largest):
    """Of either sign and every magnitude; a few are zero."""
    scales = np.exp(rng.uniform(np.log(0.3), np.log(largest), size))
    return scales * rng.uniform(-1, 1, size) * (rng.random(size) > 0.03)


def counts(rng, size):
    return np.floor(abs(spread(rng, size, 30)) ** rng.choice([1, 1, 4], size))


def successes(rng, size):
    trials = 1 + counts(rng, size)
    return [np.round(trials * rng.uniform(-0.5, 1.5, size).clip(0, 1)), trials]


def one(draw):
    return lambda rng, size: [draw(rng, size)]


def positive(rng, size):
    return np.exp(spread(rng, size, 25))


def real(rng, size):
    return spread(rng, size, 1e6)


def built_in(name, link=None):
    return next(x.family for x in SPELLINGS[name] if link in (None, x.family.link))


# name: the family, its exact log density, its outcomes, and how far out each predictor is tried
CASES = {
    "poisson": (built_in("poisson"), poisson, one(counts), [60]),
    "negative binomial": (built_in("negative_binomial"), negative_binomial, one(counts), [60, 25]),
    "zero-inflated poisson": (
        built_in("zero_inflated_poisson"),
        zero_inflated(poisson),
        one(counts),
        [60, 30],
    ),
    "zero-inflated negative binomial": (
        built_in("zero_inflated_negative_binomial"),
        zero_inflated(negative_binomial),
        one(counts),
        [60, 30, 25],
    ),
    "normal": (
        built_in("normal"),
        lambda mean, log_sigma, y: -(((y - mean) / mp.exp(log_sigma)) ** 2) / 2 - log_sigma,
        one(real),
        [1e6, 25],
    ),
    "student t": (built_in("t"), student_t, one(real), [1e6, 25, 25]),
    "exponential": (built_in("exponential"), lambda x, y: -x - y / mp.exp(x), one(positive), [60]),
    "gamma": (built_in("gamma"), gamma, one(positive), [60, 25]),
    "beta": (built_in("beta"), beta, one(lambda *x: 1 / (1 + positive(*x))), [60, 25]),
    "softmax": (SOFTMAX, softmax, lambda rng, size: counts(rng, (3, size)), [100] * 3),
}
for link, far in {"logit": 200, "probit": 200, "cloglog": 40}.items():
    CASES[f"bernoulli {link}"] = (
        built_in("bernoulli", link),
        binomial(link),
        lambda rng, size: rng.integers(2, size=(1, size)),
        [far],
    )
    CASES[f"binomial {link}"] = built_in("binomial", link), binomial(link), successes, [far]
    CASES[f"ordered {link}"] = (
        ORDINAL[link],
        ordinal(link),
        lambda rng, size: [rng.choice([-1, 0, 0, 1], size), 1 + counts(rng, size)],
        [far, 10],
    )


def shares_of_the_bound(name, size, seed):
    """For the computed and the exact change in a remainder, in each row that could be light."""
    (family, exact, draw_outcomes, extents), rng = CASES[name], np.random.default_rng(seed)
    outcomes = [1.0 * y for y in family.statistics(*draw_outcomes(rng, size))]
    etas = np.array([spread(rng, size, far) for far in extents])
    reaches = np.exp(rng.uniform(-14, 1, size) + rng.normal(size=etas.shape))
    reaches *= rng.random(etas.shape) > 0.15
    if family.name == "Ordinal":
        etas[1], reaches[1] = np.array([abs(etas[1]), reaches[1]]) * (outcomes[0] == 0)
    lengths = rng.choice([0, 1e-6, 0.01, 0.3, 1, 1, 1], (2, 1, size))
    moves = lengths * reaches * rng.uniform(-3, 3, (2, *etas.shape)).clip(-1, 1)
    if family.has_free_level:
        reaches[0], moves[:, 0] = 0, 0

    column = Predictor([np.arange(1.0 * size)], sp.csr_array((size, 0)), *np.zeros((2, 0)))
    design, pairs = Design([column] * len(etas), outcomes, size).stored(), weight_pairs(len(etas))
    lists = [x[:, None] for x in (etas, reaches, *moves)]
    found = by_row(expansion, family, design, 1 + len(etas) + len(pairs), *lists[:2])[:, 0]
    changes = by_row(remainder_change, family, design, 1, lists[0], *lists[2:])[0, 0]
    bounds = found[0] * (FLOOR + (lengths**3).sum(axis=(0, 1)))

    def remainder(row, move):
        t, slopes = [mp.mpf(x) for x in move[:, row]], found[1:, row].tolist()
        bends = [(0.5 if k == m else 1) * t[k] * t[m] for k, m in pairs]
        value = exact(*(etas[:, row] + t), *(mp.mpf(y[row]) for y in outcomes))
        return value - mp.fdot(slopes, [*t, *(-x for x in bends)])

    rows = np.flatnonzero((found[0] < 1e3) & np.isfinite(found).all(axis=0))
    with mp.workdps(80):
        true = [float(remainder(row, moves[1]) - remainder(row, moves[0])) for row in rows]
    return abs(np.array([changes[rows], true])) / bounds[rows]


@pytest.mark.parametrize("size", [1000, pytest.param(40_000, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", CASES)
def test_the_bound_holds_and_is_not_idle(name, size):
    shares = shares_of_the_bound(name, size, seed=size)
    assert shares.shape[1] > size / 2
    assert 0.3 < shares.max() <= 1


def test_every_built_in_family_is_covered():
    covered = {family.envelope for family, *_ in CASES.values()}
    families = [x.family for spellings in SPELLINGS.values() for x in spellings]
    assert {x.envelope for x in families} - {None} <= covered
