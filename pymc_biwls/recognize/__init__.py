"""From a PyMC model to a `Structure`. Nothing here samples."""
