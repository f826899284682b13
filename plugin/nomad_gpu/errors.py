"""The one exception meant for people."""


class Error(Exception):
    """A failure whose message says what went wrong and what to do. Shown without a traceback."""
