"""The change of variables from u to the coordinates, and a density seen through it."""

from typing import NamedTuple

import numpy as np

from pymc_biwls.density.density import Density, usable
from pymc_biwls.density.leaves import Leaves
from pymc_biwls.geometry import transport, warp
from pymc_biwls.geometry.metric import Metric
from pymc_biwls.native.routine import INVERSE, Routine, bind, in_order


class Whitening:
    """u has the head first, then any local scales, then the effects.

    For compiled code, `forward` goes from `u` to the leaves' tape, and `backward` from the tape to
    `gradient`. They leave out the head's Jacobian, which is constant.
    """

    def __init__(self, metric: Metric, leaves: Leaves) -> None:
        self.metric, self._tape, self._head = metric, leaves.tape, leaves.structure.head
        tape, head, root = leaves.tape, self._head, metric.root.matrix
        self.u, self.gradient = np.zeros((2, leaves.structure.size))
        forward = [bind(transport.colour_head, head, metric.offset, root, self.u, tape.coordinates)]
        backward = [bind(transport.colour_head_back, head, root, tape, self.gradient)]
        self._local = local = leaves.structure.local_scales
        self._span = span = slice(len(head), len(head) + len(local))
        if len(local):
            offset, sds = metric.local
            forward.append(bind(transport.colour_local, local, offset, sds, self.u[span], tape))
            backward.append(
                bind(transport.colour_local_back, local, sds, tape, self.gradient[span])
            )
        there: list[Routine] = []
        inverse: list[Routine] = []
        if len(metric.warp.coordinate):
            arguments = metric.warp, np.zeros((3, len(metric.warp.coordinate))), tape
            forward.append(bind(warp.apply_warp, *arguments))
            there.append(bind(warp.add_warp_jacobian, *arguments))
            backward.insert(0, bind(warp.apply_warp_back, *arguments))
            inverse = [forward[-1], leaves.forward, *there]
        backward.insert(0, leaves.backward)
        if (held := metric.conditionals) is not None:
            rest = self.u[span.stop :], self.gradient[span.stop :]
            colouring, back = held.routines(leaves, *rest)
            there.append(colouring)
            backward.insert(0, back)
            inverse = [*(inverse or [leaves.forward]), colouring]
        self.forward, self._inverse = in_order([*forward, leaves.forward, *there]), inverse
        self.backward = in_order(backward)

    def colour(self, u: np.ndarray) -> tuple[np.ndarray, float]:
        """The coordinates, and the log Jacobian from u to them."""
        self.u[:] = u
        self.forward(work=0)
        return self._tape.coordinates.copy(), self._log_jacobian()

    def whiten(self, coordinates: np.ndarray) -> tuple[np.ndarray, float]:
        """u, and the same log Jacobian."""
        coordinates = self.metric.warp.undone(coordinates)
        self._tape.coordinates[:], self._tape.log_f[0] = coordinates, 0
        for routine in self._inverse:
            routine(INVERSE, work=0)
        self.u[: len(self._head)] = self.metric.whiten(coordinates[self._head])
        offset, sds = self.metric.local
        self.u[self._span] = (coordinates[self._local] - offset) / sds
        return self.u.copy(), self._log_jacobian()

    def _log_jacobian(self) -> float:
        return self._tape.log_f.item() + self.metric.root.log_determinant


class Point(NamedTuple):
    u: np.ndarray
    gradient: np.ndarray
    coordinates: np.ndarray
    log_f: np.ndarray
    """One number: the log density of u, less the head's constant Jacobian."""

    @property
    def height(self) -> float:
        """That number, or minus infinity where a chain could not stand."""
        return usable(self.log_f.item(), self.gradient)

    def copy(self) -> Point:
        return Point(*(array.copy() for array in self))


class Whitened:
    """The density of u. For compiled code, `routine` fills in `point` from its u."""

    def __init__(self, density: Density, metric: Metric) -> None:
        self.density, self.metric, tape = density, metric, density.leaves.tape
        self.whitening = whitening = Whitening(metric, density.leaves)
        self.routine = in_order([whitening.forward, density.terms, whitening.backward])
        self.point = Point(whitening.u, whitening.gradient, tape.coordinates, tape.log_f)

    def __reduce__(self) -> tuple:
        return Whitened, (self.density, self.metric)

    def at(self, u: np.ndarray) -> Point:
        self.point.u[:] = u
        self.routine(work=self.density.work)
        self.density.halt.check()
        return self.point.copy()

    def through(self, coordinates: np.ndarray) -> Point:
        return self.at(self.whitening.whiten(coordinates)[0])

    def along_head(self, head_u: np.ndarray) -> Point:
        """With the effects at their conditional means."""
        return self.at(np.append(head_u, np.zeros(len(self.point.u) - len(head_u))))
