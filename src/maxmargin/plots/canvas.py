"""The axes to draw on, and text that is safe to put there."""

from typing import Any

from maxmargin._extras import import_extra


def axes_or_new(ax: Any) -> Any:
    if ax is not None:
        return ax
    pyplot = import_extra("matplotlib.pyplot", extra="plots", purpose="Plotting")
    return pyplot.subplots(layout="constrained")[1]


def plain(text: Any) -> str:
    """A user's label, which matplotlib must not read as mathematics."""
    return str(text).replace("$", r"\$")
