"""Machine code: PyTensor graphs and Numba loops as cached routines that call one another."""
