"""The exception that commands report without a traceback."""


class InputError(ValueError):
    """A file, argument or value that the user supplied cannot be used. The message names the cause."""
