"""Numbers as every view of a report spells them."""

from collections.abc import Callable

from fuzzy_gym.simulation.episodes import RUIN

_MOST_DIGITS = 12


def number(value: float | None, digits: int = 5) -> str:
    if value is None:
        return "none"
    if abs(value) > -RUIN * 1e-8:  # even averaged over many episodes
        return "-inf" if value < 0 else "inf"
    return (
        f"{value + 0.0:.{digits}g}"
        if abs(value) < 10**digits or abs(value) > 1e9
        else f"{value:.0f}"
    )


def percent(share: float, digits: int = 3) -> str:
    return f"{float(f'{100 * share:.{digits}g}') + 0:.{_MOST_DIGITS}g}%"


def beside(
    value: float, threshold: float, spell: Callable[[float, int], str] = number, digits: int = 4
) -> str:
    """With enough digits to show on which side of the threshold the value lies."""
    apart = (n for n in range(digits, _MOST_DIGITS) if spell(value, n) != spell(threshold, n))
    return spell(value, next(apart, digits))


def share_beside(share: float, threshold: float) -> str:
    return beside(share, threshold, percent, 3)
