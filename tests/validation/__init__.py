"""The long evidence, which `make validate` runs."""
