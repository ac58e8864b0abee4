"""A generic family's slopes, which only shape proposals, so no posterior would show a fault."""

import numpy as np
import pytensor.tensor as pt
import pytest

from pymc_biwls.evaluation import evaluate
from pymc_biwls.families.derivatives import derivative
from pymc_biwls.families.generic import generic_family

FORMULAS = {
    "quotient": lambda x: (x + 2) / (3 + x * x),
    "power": lambda x: (x * x) ** (x + 2),
    "power of zero": lambda x: x + pt.zeros((), "float64") ** pt.exp(x),
    "power of an exponential": lambda x: pt.exp(x) ** pt.sin(x),
    "corners": lambda x: pt.maximum(x, 0.5) * pt.minimum(x * x, x) + pt.clip(2 * x, x - 1, 1),
    "shifted": lambda x: (m := pt.maximum(x, 1)) + pt.log(pt.exp(x - m) + pt.exp(1 - m)),
    "softplus": lambda x: pt.softplus(3 * x),
    "strata": lambda x: -pt.log(pt.exp(x) + pt.exp(-2 * x) + pt.exp(x * x) + pt.exp(x / 2)),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_slopes_and_scores_match_differences(name, caplog):
    output = FORMULAS[name](x := pt.dscalar())
    row = generic_family(name, output, [x], [], False).row(x)
    for at in (-1.7, -0.4, 0.3, 0.8, 2.1):
        below, value, above = (evaluate([output], {x: at + d})[0] for d in (-1e-6, 0, 1e-6))
        found = evaluate([row.log_density, derivative(output, x), *row.scores], {x: at})
        np.testing.assert_allclose(found, [value, *[(above - below) / 2e-6] * 2], rtol=1e-6)
    assert not caplog.records  # such as PyTensor's traceback for a rewrite that fails
