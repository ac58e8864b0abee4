"""Keep the graphs that are built from a model, for the next fit of it.

They hold `pm.Data` by reference, so only a change to the model's own graph outdates them.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pytensor
from pymc import Model
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import ancestors

from pymc_biwls.compat import ops
from pymc_biwls.evaluation import checksum

_MOST_CONSTANTS = 10**6  # numbers, whose checksum takes less time than a graph does to build
_memories: WeakKeyDictionary[Model, Memory] = WeakKeyDictionary()


class Memory:
    def __init__(self, parts: Sequence = (), settings: Any = None) -> None:
        self.parts, self.settings = parts, settings
        self._results: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple:
        return Memory, ()

    def __call__[T](self, name: Hashable, build: Callable[[], T]) -> T:
        """What `build` returned when this `name` was last asked for, if it ever was."""
        if name not in self._results:
            self._results[name] = build()
        return self._results[name]

    def is_like(self, other: Memory) -> bool:
        is_same = [*map(id, self.parts)] == [*map(id, other.parts)]
        return is_same and self.settings == other.settings


def memory_of(model: Model) -> Memory:
    """An empty one unless the model is as it was, and holds no code of the user's."""
    variables = list(ancestors([*model.named_vars.values(), *model.rvs_to_values.values()]))
    operations = [x.owner.op for x in variables if x.owner]
    constants = [x.data for x in variables if isinstance(x, Constant)]
    arrays = [x for x in constants if isinstance(x, np.ndarray)]
    parts = [*model.rvs_to_transforms.values(), *operations]
    if any(map(_is_users, parts)) or sum(x.size for x in arrays) > _MOST_CONSTANTS:
        return Memory()
    parts += variables
    starts = [x if _is_named(x) else checksum(x) for x in model.rvs_to_initial_values.values()]
    new = Memory(parts, (pytensor.config.floatX, starts, [*map(checksum, arrays)]))
    if not (model in _memories and _memories[model].is_like(new)):
        _memories[model] = new
    return _memories[model]


def forget(model: Model) -> None:
    _memories.pop(model, None)


def _is_named(start: Any) -> bool:
    return start is None or isinstance(start, str | Variable)


def _is_users(part: Any) -> bool:
    """PyMC calls such code again for each fit, and it may read anything."""
    if isinstance(part, HasInnerGraph):
        inner = (x.owner.op for x in ancestors(part.inner_outputs) if x.owner)
        if any(map(_is_users, inner)):
            return True
    module = getattr(part, "args_fn", type(part)).__module__
    return isinstance(part, ops.CUSTOM) or not module.startswith(("pytensor.", "pymc.", "builtins"))
