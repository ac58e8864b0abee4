"""Notice when a model, or any array in it, has changed since it was read."""

from pytensor.compile import SharedVariable

from pymc_biwls.evaluation import checksum, constant
from pymc_biwls.recognize.inspection import data_in
from pymc_biwls.recognize.model_graph import ModelGraph


class DataWatch:
    def __init__(self, graph: ModelGraph) -> None:
        self._model, self._names = graph.model, len(graph.model.named_vars)
        # The log density has arrays that the model's own graph lacks, as in a CustomDist's logp.
        self._sources = data_in([*graph.untouched.values(), *graph.model.basic_RVs])
        self._shared = [(x, constant(x)) for x in self._sources if isinstance(x, SharedVariable)]
        self._checksums = [checksum(constant(source)) for source in self._sources]

    def is_replaced(self) -> bool:
        """Whether `pm.set_data` has put in another array, or the model has grown. This is quick."""
        has_grown = len(self._model.named_vars) != self._names
        return has_grown or any(constant(shared) is not array for shared, array in self._shared)

    def is_edited(self) -> bool:
        """Whether an array was changed in place. This reads all the data."""
        return [checksum(constant(source)) for source in self._sources] != self._checksums
