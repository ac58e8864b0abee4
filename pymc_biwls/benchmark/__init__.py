"""Compare the sampler with its peers: `python -m pymc_biwls.benchmark`, or `compare(model)`."""

from pymc_biwls.benchmark.runner import compare

__all__ = ["compare"]
