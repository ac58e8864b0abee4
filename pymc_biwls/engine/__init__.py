"""The sampler proper: it knows a `Structure`, and nothing of PyMC."""
