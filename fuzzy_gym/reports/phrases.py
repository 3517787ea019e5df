"""Numbers, times and names as the report and its pictures spell them."""

import math

from fuzzy_gym.certification import spelling

_MOST_LETTERS = 34


def number(value: float | None, digits: int = 4) -> str:
    """With commas in thousands. What counts as ruin is infinite."""
    if value is None or math.isnan(value):
        return "not measured"
    if 1000 <= abs(value) < 1e9:
        return f"{round(value, max(digits - 1 - int(math.log10(abs(value))), 0)):,.15g}"
    return spelling.number(value, digits)


def apart(first: float | None, second: float | None, digits: int = 4) -> tuple[str, str]:
    """Two numbers to compare, with up to two more digits if they would otherwise look equal."""
    spelt = [(number(first, own), number(second, own)) for own in range(digits, digits + 3)]
    return next((pair for pair in spelt if pair[0] != pair[1]), spelt[0])


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def duration(steps: int, period: float | None) -> str:
    return f"{number(steps * period)} s" if period else f"{steps:,} step{'s' * (steps != 1)}"


def label(text: str, most: int = _MOST_LETTERS) -> str:
    """A user's name on one short line, without the characters that no picture can hold."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    kept = (most - 1) // 2
    return text if len(text) <= most else f"{text[:kept]}\N{HORIZONTAL ELLIPSIS}{text[-kept:]}"
