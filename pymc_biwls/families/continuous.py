"""Continuous outcomes. Every dispersion is one more predictor, on the log scale."""

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_biwls.families.base import Family, Row, register
from pymc_biwls.families.special import bounded_exp, log_gamma_ratio, shape_information


def normal_row(mean: Variable, log_sigma: Variable, y: Variable) -> Row:
    inverse_sigma = bounded_exp(-log_sigma)
    z = (y - mean) * inverse_sigma
    # Halfway between the expected curvature in log sigma (2) and the observed (2z²): a Newton
    # step from a bad start then changes log sigma by less than one.
    return Row(
        -0.5 * z * z - log_sigma,
        [z * inverse_sigma, z * z - 1],
        {(0, 0): inverse_sigma**2, (1, 1): 1 + z * z},
    )


def student_t_row(mean: Variable, log_sigma: Variable, log_nu: Variable, y: Variable) -> Row:
    inverse_sigma, nu = bounded_exp(-log_sigma), bounded_exp(log_nu)
    z = (y - mean) * inverse_sigma
    ratio, ratio_slope = log_gamma_ratio(log_nu - np.log(2), 0.5)
    log_excess = pt.log1p(z * z / nu)
    trust = (nu + 1) / (nu + z * z)
    return Row(
        ratio - log_sigma - 0.5 * (nu + 1) * log_excess,
        [
            trust * z * inverse_sigma,
            trust * z * z - 1,
            ratio_slope + 0.5 * (trust * z * z - nu * log_excess),
        ],
        {
            (0, 0): trust * (nu + 1) / (nu + 3) * inverse_sigma**2,
            (1, 1): 2 * nu / (nu + 3),
            (1, 2): -2 * nu / ((nu + 1) * (nu + 3)),
            (2, 2): 3.5 / (nu * (nu + 2.4) + 3.5),
        },
    )


def exponential_row(eta: Variable, y: Variable) -> Row:
    relative = y * bounded_exp(-eta)
    return Row(-eta - relative, [relative - 1], {(0, 0): 0.5 * (1 + relative)})


def gamma_row(eta: Variable, log_shape: Variable, y: Variable, log_y: Variable) -> Row:
    shape, relative = bounded_exp(log_shape), y * bounded_exp(-eta)
    half_deviance = relative - 1 + eta - log_y
    # shape·log(shape) - shape - log Γ(shape) and its slope, by Stirling where they would cancel
    large = shape > 1e4
    normaliser = pt.switch(
        large,
        0.5 * log_shape - 0.9189385332046728 - 1 / (12 * shape),
        shape * (log_shape - 1) - pt.gammaln(shape),
    )
    slope = pt.switch(large, 0.5 + 1 / (12 * shape), shape * (log_shape - pt.psi(shape)))
    return Row(
        normaliser - shape * half_deviance,
        [shape * (relative - 1), slope - shape * half_deviance],
        {
            (0, 0): 0.5 * shape * (1 + relative),
            (1, 1): 0.5 * (shape_information(shape) + shape * abs(half_deviance)),
        },
    )


def beta_row(eta: Variable, log_kappa: Variable, log_y: Variable, log_not_y: Variable) -> Row:
    kappa, mean, complement = bounded_exp(log_kappa), pt.sigmoid(eta), pt.sigmoid(-eta)
    a, b = kappa * mean, kappa * complement
    # Γ(a) = Γ(a + 1) / a keeps the terms finite when a or b underflows.
    log_a, log_b = log_kappa - pt.softplus(-eta), log_kappa - pt.softplus(eta)
    log_beta = pt.gammaln(a + 1) + pt.gammaln(b + 1) - log_a - log_b - pt.gammaln(kappa)
    a_score = 1 + a * (log_y - pt.psi(a + 1) + pt.psi(kappa))
    b_score = 1 + b * (log_not_y - pt.psi(b + 1) + pt.psi(kappa))
    a_weight, b_weight = shape_information(a), shape_information(b)
    return Row(
        a * log_y + b * log_not_y - log_beta,
        [complement * a_score - mean * b_score, a_score + b_score],
        {
            (0, 0): a * complement + complement**2 * a_weight + mean**2 * b_weight,
            (0, 1): complement * a_weight - mean * b_weight + 0.5 * (mean - complement),
            (1, 1): a_weight + b_weight - shape_information(kappa),
        },
    )


def _location_and_scale(mean: Variable, sigma: Variable) -> list[Variable]:
    return [mean, pt.log(sigma)]


register(
    "normal",
    Family("Normal", "identity", normal_row, is_least_squares=True, concave_in=1),
    _location_and_scale,
)
register(
    "lognormal",
    Family(
        "LogNormal",
        "identity",
        normal_row,
        lambda y: [np.log(y)],
        is_least_squares=True,
        concave_in=1,
    ),
    _location_and_scale,
)
register(
    "t",
    Family("StudentT", "identity", student_t_row),
    lambda nu, mean, sigma: [mean, pt.log(sigma), pt.log(nu)],
)
register(
    "exponential",
    Family("Exponential", "log", exponential_row, concave_in=1),
    lambda mean: [pt.log(mean)],
)
register(
    "gamma",
    Family("Gamma", "log", gamma_row, lambda y: [y, np.log(y)], concave_in=1),
    lambda shape, scale: [pt.log(shape * scale), pt.log(shape)],
)
register(
    "beta",
    Family("Beta", "logit", beta_row, lambda y: [np.log(y), np.log1p(-y)]),
    lambda a, b: [pt.log(a / b), pt.log(a + b)],
)
