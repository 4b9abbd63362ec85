"""The error that the command line reports without a traceback."""


class InputError(ValueError):
    """A mistake in a flag or a file, with a message that says how to mend it."""
