"""The shape of the posterior: its working Gaussian, its modes and its whitening."""
