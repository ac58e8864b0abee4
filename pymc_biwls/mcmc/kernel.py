"""The proposal, its density and the Hastings ratio, as PyTensor graphs.

Notation: f is the posterior density, g the gradient of log f, and H = X'WX + R⁻¹ = LL' the IWLS
precision. Noise is an input: nothing here draws a random number.
"""

from collections.abc import Callable
from typing import NamedTuple

import pytensor.tensor as pt
from pytensor.graph.basic import Variable

_LARGEST_ERROR = 2.0  # in a log ratio: beyond it a path, or its way back, is nearly always rejected


def log_hastings_ratio(
    log_f_from: Variable, log_f_to: Variable, log_q_forward: Variable, log_q_reverse: Variable
) -> Variable:
    """log f(β*) - log f(β) + log q(β | β*) - log q(β* | β)."""
    return log_f_to - log_f_from + log_q_reverse - log_q_forward


def log_noise_density(noise: Variable) -> Variable:
    """Of one standard Normal number, up to a constant."""
    return -0.5 * noise * noise


# Gamerman's proposal, with the weights of the state that it leaves


class Proposal(NamedTuple):
    """N(m, C), with C⁻¹ = LL'."""

    mean: Variable
    factor: Variable


def iwls_proposal(beta: Variable, gradient: Variable, precision: Variable) -> Proposal:
    """m = β + H⁻¹g, which equals C (R⁻¹a + X'Wỹ) and never divides by a weight."""
    factor = pt.linalg.cholesky(precision)
    return Proposal(beta + pt.linalg.cho_solve((factor, True), gradient), factor)


def propose(proposal: Proposal, noise: Variable) -> Variable:
    """β* = m + L'⁻¹v."""
    return proposal.mean + pt.linalg.solve_triangular(proposal.factor.T, noise, lower=False)


def log_proposal_density(proposal: Proposal, beta: Variable) -> Variable:
    """log q(β), up to a constant."""
    noise = proposal.factor.T @ (beta - proposal.mean)
    return log_noise_density(noise).sum() + pt.log(pt.diagonal(proposal.factor)).sum()


# The same proposal with held weights, cut into sub-steps. In u = L'(β - c) it acts on each
# coordinate alone. One sub-step of angle π/2 gives u* = u + g + v, which is m + L'⁻¹v; the final v
# is minus the noise that would propose the way back, and the two log-determinants cancel.


def kick(u: Variable, v: Variable, gradient: Variable, tan_half_angle: Variable) -> Variable:
    """Push v by the residual g + u, which is zero where the posterior is the working Gaussian."""
    return v + tan_half_angle * (gradient + u)


def rotate(u: Variable, v: Variable, cos: Variable, sin: Variable) -> tuple[Variable, Variable]:
    """Move exactly as under the working Gaussian."""
    return u * cos + v * sin, v * cos - u * sin


def is_accurate(log_ratio: Variable) -> Variable:
    """Whether a path was cut finely enough. The way back has the opposite log ratio."""
    return abs(log_ratio) < _LARGEST_ERROR


def is_irreversible(coarser_way_back: Variable) -> Variable:
    """Whether the way back, of that log ratio, would stop at a coarser path than the way there."""
    return is_accurate(coarser_way_back)


def impulse(gradient: Variable, guide: Variable, stride: Variable) -> Variable:
    """The gradient for a kick after `stride` sub-steps that followed a `guide`'s gradient alone."""
    return guide + stride * (gradient - guide)


def leap_density(square: Variable, dimensions: Variable) -> Variable:
    """Student's, of two degrees of freedom and up to a factor, at a squared distance in widths."""
    return pt.exp(-(1 + dimensions / 2) * pt.log(1 + square / 2))


# Where a quadratic stands in for the light rows, the sub-steps and the ratio above use that, and
# the rows' remainders add one more term to the ratio.


def log_remainder_ratio(remainder_from: Variable, remainder_to: Variable) -> Variable:
    """That term, from the remainders' sums."""
    return remainder_to - remainder_from


def sampled_row(bound: Variable, change: Variable, uniform: Variable) -> Variable:
    """A drawn row's share of that term, when each is drawn a Poisson(`bound`) number of times.

    Thinning leaves a Poisson(φ) count, which the way back would draw at the rate φ*. The rates
    differ by the `change` in the row's remainder, which so cancels from the ratio.
    """
    forward, reverse = bound - pt.maximum(change, 0), bound - pt.maximum(-change, 0)
    return pt.switch(uniform * bound < forward, pt.log(reverse / forward), 0.0)


def transition(
    log_f: Callable[[Variable], Variable],
    u: Variable,
    noise: Variable,
    angle: Variable,
    substeps: int,
    log_uniform: Variable,
) -> list[Variable]:
    """The next u, and the log Hastings ratio."""

    def kicked(u: Variable, v: Variable) -> Variable:
        return kick(u, v, pt.grad(log_f(u), u), pt.tan(angle / 2))

    proposed, v = u, noise
    for _ in range(substeps):
        proposed, v = rotate(proposed, kicked(proposed, v), pt.cos(angle), pt.sin(angle))
        v = kicked(proposed, v)
    forward, reverse = log_noise_density(noise).sum(), log_noise_density(v).sum()
    log_ratio = log_hastings_ratio(log_f(u), log_f(proposed), forward, reverse)
    return [pt.switch(log_uniform < log_ratio, proposed, u), log_ratio]
