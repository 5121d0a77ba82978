"""The error that the command line prints without a traceback."""


class InputError(ValueError):
    """A file, model or setting cannot be used. The message names the cause."""
