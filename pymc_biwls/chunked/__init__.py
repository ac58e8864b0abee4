"""Data in chunks, which are never in memory together. Only `pieces` knows of Dask."""
