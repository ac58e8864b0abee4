"""Continuous outcomes. Every dispersion is one more predictor, on the log scale."""

from dataclasses import replace

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_biwls.families.base import Family, Row, register
from pymc_biwls.families.envelope import (
    Envelope,
    Span,
    exp,
    line,
    sigmoid,
    softplus,
    stirling_error,
    tight_softplus,
)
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


def normal_envelope(mean: Span, log_sigma: Span, y: Variable) -> Envelope:
    z = line(mean - Span(y)) * exp(-log_sigma)
    return (z * z).times(0.5) + line(log_sigma)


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


def student_t_envelope(mean: Span, log_sigma: Span, log_nu: Span, y: Variable) -> Envelope:
    residual, log_weight = mean - Span(y), -(log_sigma + log_sigma + log_nu)
    excess = line(residual) * line(residual) * exp(log_weight)
    slope = 1 / (1 + residual.nearest**2 * pt.exp(log_weight.low))
    log_excess = excess.inside(Envelope(pt.log1p(excess.size), slope, slope**2, 2 * slope**3))
    # By Stirling, the ratio of Gamma functions is ν softplus(-log ν) / 2 + μ(ν/2 + ½) - μ(ν/2).
    nu, least = exp(log_nu), pt.exp(log_nu.low) / 2
    ratio = (nu * tight_softplus(-log_nu)).times(0.5) + Envelope(nu.size * log_nu.farthest)
    ratio += stirling_error(softplus(log_nu), least + 0.5) + stirling_error(line(log_nu), least)
    return ratio + line(log_sigma) + ((nu + Envelope(1.0)) * log_excess).times(0.5)


def exponential_row(eta: Variable, y: Variable) -> Row:
    relative = y * bounded_exp(-eta)
    return Row(-eta - relative, [relative - 1], {(0, 0): 0.5 * (1 + relative)})


def exponential_envelope(eta: Span, y: Variable) -> Envelope:
    return line(eta) + exp(-eta).times(y)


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


def gamma_envelope(eta: Span, log_shape: Span, y: Variable, log_y: Variable) -> Envelope:
    shape, log_relative = exp(log_shape), Span(log_y) - eta
    normaliser = line(log_shape) + stirling_error(line(log_shape), pt.exp(log_shape.low))
    rounded = Envelope(shape.size * (log_shape.farthest + eta.farthest))
    return normaliser + rounded + shape * (exp(log_relative) + Envelope(1.0) + line(log_relative))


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


def beta_envelope(eta: Span, log_kappa: Span, log_y: Variable, log_not_y: Variable) -> Envelope:
    """By Stirling: κ times a divergence, plus ½ log x - μ(x) for each shape x, less that of κ."""
    kappa, least = exp(log_kappa), pt.exp(log_kappa.low)
    divergence = sigmoid(eta) * line(eta - Span(log_y - log_not_y)) + tight_softplus(eta)
    whole = kappa * (divergence + Envelope(-log_not_y)) + Envelope(kappa.size * log_kappa.farthest)
    for side in (eta, -eta):
        log_shape = line(log_kappa) + softplus(-side)
        whole += log_shape.times(0.5) + stirling_error(log_shape, least * pt.sigmoid(side.low))
    return whole + stirling_error(line(log_kappa), least)


def _location_and_scale(mean: Variable, sigma: Variable) -> list[Variable]:
    return [mean, pt.log(sigma)]


_NORMAL = Family(
    "Normal", "identity", normal_row, is_least_squares=True, concave_in=1, envelope=normal_envelope
)
register("normal", _NORMAL, _location_and_scale)
register(
    "lognormal",
    replace(_NORMAL, name="LogNormal", statistics=lambda y: [np.log(y)]),
    _location_and_scale,
)
register(
    "t",
    Family("StudentT", "identity", student_t_row, envelope=student_t_envelope),
    lambda nu, mean, sigma: [mean, pt.log(sigma), pt.log(nu)],
)
register(
    "exponential",
    Family("Exponential", "log", exponential_row, concave_in=1, envelope=exponential_envelope),
    lambda mean: [pt.log(mean)],
)
register(
    "gamma",
    Family(
        "Gamma", "log", gamma_row, lambda y: [y, np.log(y)], concave_in=1, envelope=gamma_envelope
    ),
    lambda shape, scale: [pt.log(shape * scale), pt.log(shape)],
)
register(
    "beta",
    Family("Beta", "logit", beta_row, lambda y: [np.log(y), np.log1p(-y)], envelope=beta_envelope),
    lambda a, b: [pt.log(a / b), pt.log(a + b)],
)
