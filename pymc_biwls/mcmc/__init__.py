"""From a whitened density to draws."""
