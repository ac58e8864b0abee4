"""The errors that reading a model can raise."""


class UnsupportedModelError(ValueError):
    """The model, or a variable asked for, is not one that the step can sample."""


class InvalidDataError(ValueError):
    """The data give the model a log density that is not finite."""


class ImproperPosteriorError(UnsupportedModelError):
    """Neither the priors nor the data bound some coefficients."""
