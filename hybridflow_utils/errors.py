"""The error that every package raises for a user's mistake."""


class InputError(ValueError):
    """Bad input. The message names the cause and is shown without a traceback."""
