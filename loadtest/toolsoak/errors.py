"""The one error that users see without a traceback."""


class UsageError(Exception):
    """Bad input or an unusable endpoint. The message names the cause and the likely fix; the exit code is 2."""
