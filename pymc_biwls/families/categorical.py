"""Outcomes in classes: unordered under the softmax, ordered under a cumulative link."""

import math
from collections.abc import Callable
from functools import partial, reduce
from itertools import combinations
from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_biwls.families.base import Family, Row
from pymc_biwls.families.envelope import LARGEST_SKEW, Envelope, Span
from pymc_biwls.families.latent import LATENTS, Latent
from pymc_biwls.families.special import LINKS, Tails

MOST_UNROLLED, MOST_BOUNDED = 4, 12
"""Classes whose rows, and whose bounds, are compiled as graphs, which grow as their square."""


def softmax_row(*arguments: Variable) -> Row:
    """Takes one predictor for each class, then the count of each class."""
    classes = len(arguments) // 2
    etas, counts = arguments[:classes], arguments[classes:]
    largest, trials = reduce(pt.maximum, etas), pt.add(*counts)
    odds = [pt.exp(eta - largest) for eta in etas]
    inverse_total = 1 / pt.add(*odds)
    p = [value * inverse_total for value in odds]
    fit = pt.add(*(count * (eta - largest) for count, eta in zip(counts, etas, strict=True)))
    return Row(
        fit + trials * pt.log(inverse_total),
        [count - trials * share for count, share in zip(counts, p, strict=True)],
        {
            (k, m): trials * p[k] * (1 - p[k] if k == m else -p[m])
            for k in range(classes)
            for m in range(k, classes)
        },
    )


def softmax_envelope(*arguments: Any) -> Envelope:
    """The third derivative is a third central moment of the moves, so under range × variance."""
    classes = len(arguments) // 2
    etas, trials = arguments[:classes], pt.add(*arguments[classes:])
    largest, radii = reduce(pt.maximum, (x.centre for x in etas)), [x.radius for x in etas]
    odds, width = [pt.exp(x.centre - largest) for x in etas], pt.add(*radii)
    width = pt.minimum(width, 2 * reduce(pt.maximum, radii))
    pairs = combinations(range(classes), 2)
    variance = sum(odds[k] * odds[m] * (radii[k] + radii[m]) ** 2 for k, m in pairs)
    variance *= pt.exp(width) / pt.add(*odds) ** 2  # no probability grows by more
    size = classes + 2 * reduce(pt.maximum, (x.farthest for x in etas))
    third = pt.minimum(width * variance, LARGEST_SKEW * width**3)
    return Envelope(size, width, width**2, third).times(trials)


def ordinal_row(
    tails: Callable[[Variable], Tails],
    upper: Variable,
    width: Variable,
    position: Variable,
    count: Variable,
) -> Row:
    """The probability F(upper) - F(upper - width), observed `count` times.

    `position` is -1 in the first class and 1 in the last, where the open end is left out and
    `width` is zero.
    """
    high, low = tails(upper), tails(upper - width)
    first, last = position < 0, position > 0
    # Take the difference in whichever tail is smaller, where it does not cancel.
    from_above = last | (~first & (upper - 0.5 * width > 0))
    log_near = pt.switch(from_above, low.log_above, high.log_below)
    log_far = pt.switch(from_above, high.log_above, low.log_below)
    kept = pt.switch(first | last, 1.0, -pt.expm1(log_far - log_near))
    near_rate = pt.switch(from_above, low.rate_above, high.rate_below) / kept
    far_rate = pt.switch(from_above, high.rate_above, low.rate_below) * (1 - kept) / kept
    high_score = pt.switch(from_above, far_rate, near_rate)
    low_score = -pt.switch(from_above, near_rate, far_rate)
    # Observed curvatures of the two ends, taken as binary outcomes, plus that of the width.
    high_weight = pt.switch(last, 0.0, high.rate_below * high.rate_above)
    low_weight = pt.switch(first, 0.0, low.rate_below * low.rate_above)
    return Row(
        count * (log_near + pt.log(kept)),
        [count * (high_score + low_score), -count * low_score],
        {
            (0, 0): count * (high_weight + low_weight),
            (0, 1): -count * low_weight,
            (1, 1): count * (low_weight - high_score * low_score),
        },
    )


def ordinal_envelope(
    latent: Latent, upper: Span, width: Span, position: Variable, count: Variable
) -> Envelope:
    """Between two cut points, the log density is log w + log ∫ exp ψ(s) ds over [0, 1].

    There ψ = log f(upper - sw). The integral's third derivative is E ψ''' + 3 cov(ψ', ψ'') plus the
    third central moment of ψ', which the ranges of ψ' and ψ'' bound.
    """
    move = upper.radius + width.radius
    between = Span(upper.centre - width.centre / 2, width.centre / 2 + move)
    first, second, third = latent.slopes(between)
    slopes = width.high * second * move + first * width.radius
    bends = width.high * third * move**2 + 2 * second * move * width.radius
    narrowest = pt.maximum(width.low, 0.0)  # whose inverse is infinite if the cut points can cross
    inner = third * move**3 + 0.75 * slopes * bends + LARGEST_SKEW * slopes**3
    if latent is LATENTS["logit"]:  # whose probability is F(upper) (1 - F(lower)) (1 - exp(-w))
        inner = (latent.below(upper) + latent.above(upper - width)).third
    inner += 2 * (width.radius / narrowest) ** 3  # of log w, and at least that of log(1 - exp(-w))
    below, above = latent.below(between), latent.above(between)
    size = (below.size + above.size) * (1 + move) ** 2 * (1 + 1 / narrowest) * (1 + first)
    ends = [latent.below(upper), latent.above(upper)]

    def by_position(inner: Variable, first: Variable, last: Variable) -> Variable:
        return count * pt.switch(position < 0, first, pt.switch(position > 0, last, inner))

    return Envelope(
        by_position(size, *(x.size + x.first + x.second for x in ends)),
        third=by_position(inner, *(x.third for x in ends)),
    )


SOFTMAX = Family(
    "Categorical",
    "softmax",
    softmax_row,
    concave_in=math.inf,
    envelope=softmax_envelope,
    has_free_level=True,
)
ORDINAL = {
    name: Family(
        "Ordinal",
        name,
        partial(ordinal_row, tails),
        concave_in=2,
        envelope=partial(ordinal_envelope, LATENTS[name]),
    )
    for name, (_, tails) in LINKS.items()
}
