"""From the coordinates to the values, which both the density and the whitening need."""

from collections.abc import Mapping

import numpy as np

from pymc_biwls.density import stages
from pymc_biwls.density.layout import Layout
from pymc_biwls.density.runs import ONLY_BLOCK, add_transposed
from pymc_biwls.density.stages import Tape
from pymc_biwls.native.routine import bind, in_order
from pymc_biwls.regression import Effects, Piece


class Leaves:
    """Routines over one thread's `tape`, given the variables that other steps sample.

    `forward` begins an evaluation at the tape's coordinates, and sets the leaves and products.
    `backward` ends it, and carries the derivatives in the values to the coordinates.
    """

    def __init__(self, layout: Layout, given: Mapping[str, np.ndarray]) -> None:
        self.structure = structure = layout.structure
        count = len(structure.effects.coordinate)
        lengths = structure.size, structure.size, *[layout.mixing.shape[1]] * 2, count, 1
        self.tape = tape = Tape(*map(np.zeros, lengths))
        # Unsigned, so that compiled code need not allow for indices that count from the end
        self.effects = Effects(*(indices.astype(np.uint64) for indices in structure.effects))
        self.given = {
            name: np.array(value, dtype=float if np.asarray(value).dtype.kind == "f" else None)
            for name, value in given.items()
        }
        forward = [bind(stages.begin, tape)]
        backward = [bind(stages.multiply_back, structure.products, tape)]
        if count:
            scales = layout.scale_runs, ONLY_BLOCK, tape.by_scale, tape.adjoint
            backward.insert(0, bind(add_transposed, *scales))
        for code, (leaf, span) in zip(layout.leaf_code, structure.leaves, strict=True):
            arguments, gradients = self.views(leaf)
            forward.append(code.bind_value(arguments, tape.values[span]))
            if gradients:
                backward.append(code.bind_pullback(arguments, tape.adjoint[span], gradients))
        if len(structure.products):
            forward.append(bind(stages.multiply, structure.products, tape.values))
        self.forward, self.backward = in_order(forward), in_order(backward)

    def views(self, piece: Piece) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Where a piece reads its arguments, and where it adds its gradients."""
        blocks = [self.structure.blocks[name] for name in piece.sampled]
        sampled = [self.tape.coordinates[block.span].reshape(block.shape) for block in blocks]
        gradients = [self.tape.gradient[block.span] for block in blocks]
        return [*sampled, *(self.given[name] for name in piece.given)], gradients

    def give(self, given: Mapping[str, np.ndarray]) -> None:
        """Condition on new values of the variables that other steps sample."""
        for name, value in given.items():
            self.given[name][...] = value

    def at(self, coordinates: np.ndarray) -> np.ndarray:
        """The values, with the effects not yet scaled."""
        self.tape.coordinates[:] = coordinates
        self.forward(work=0)
        return self.tape.values.copy()
