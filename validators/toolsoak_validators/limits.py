"""What a response may cost. Past a limit it ends as `limit-exceeded`."""

MAX_EVENT_BYTES = 32 << 20  # one SSE event, or a body that is not streamed
MAX_RESPONSE_BYTES = 128 << 20
MAX_DEPTH = 128  # of JSON values
MAX_CALLS = 1024
MAX_CHOICES = 128


class LimitError(Exception):
    """Input past one of the limits above."""
