"""Find vectors that are better read as predictors of their own than as parts of coefficients.

In `slope[item] * ability[person]` each product could be a coefficient, but there would be as many
as rows, and no ability could be an effect.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort

from pymc_biwls.compat import ops
from pymc_biwls.evaluation import operation
from pymc_biwls.recognize.inspection import Inspector
from pymc_biwls.regression import Structure

_FEWEST_CROSSED = 4  # elements, from which a funnel under their scale can trap a chain
_MOST_DRIVERS = 100  # in one variable: each costs the metric two evaluations of the leaves


class Crossed(NamedTuple):
    variables: frozenset = frozenset()
    own_scalings: frozenset = frozenset()
    """The products that make effects of them, through which all their uses pass."""


def crossed_names(structure: Structure, signed: Collection[str]) -> set[str]:
    """Those that are multiplied or bent together with other variables, or are long."""
    in_products = np.isin(np.arange(structure.size), structure.products[:, 1:])
    in_company = {x for leaf, _ in structure.leaves if len(leaf.sampled) > 1 for x in leaf.sampled}
    found = set()
    for name, block in structure.blocks.items():
        count = np.count_nonzero(structure.is_curved[block.span])
        is_joined = name in signed and (name in in_company or in_products[block.span].any())
        if count >= (_FEWEST_CROSSED if is_joined else _MOST_DRIVERS):
            found.add(name)
    return found


def with_own_scalings(
    variables: Collection[Variable], terms: Sequence[Variable], inspector: Inspector
) -> Crossed:
    users = defaultdict(set)
    for node in toposort(terms) if variables else ():
        for operand in node.inputs:
            users[operand].add(node.outputs[0])
    scalings = set()
    for variable in variables:
        user = variable
        while (user is variable or operation(user) in ops.GATHERS) and len(users[user]) == 1:
            operand, (user,) = user, users[user]
            if operation(user) is ops.Mul:
                is_once = inspector.size(user) == inspector.size(variable)
                others = (x for x in user.owner.inputs if x is not operand and inspector.roots(x))
                if is_once or all(inspector.size(x) == 1 for x in others):
                    scalings.add(user)
    return Crossed(frozenset(variables), frozenset(scalings))
