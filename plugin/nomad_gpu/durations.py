"""Durations as Go writes them, such as "1m30s"."""

import re

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_TERM = rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_UNITS)})"
_LONGEST = 2**63 / 1e9  # Go's limit


def parse(text: str) -> float:
    """Seconds, above zero. A ValueError says what is wrong, as a predicate."""
    if not re.fullmatch(rf"[+-]?(?:{_TERM})+", text):
        raise ValueError("is not a duration with a unit (ms, s, m or h)")
    seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_TERM, text))
    if text.startswith("-") or not seconds:
        raise ValueError("is not longer than zero")
    if seconds > _LONGEST:
        raise ValueError("is too long")
    return seconds
