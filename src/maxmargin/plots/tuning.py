"""The scores of a search, and the course of a path."""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from maxmargin._public import public
from maxmargin.estimators.search.path import RegularizationPath
from maxmargin.plots.canvas import axes_or_new, plain

_SYMBOLS = {"gamma": "γ", "epsilon": "ε"}


@public
def plot_grid_scores(search: BaseEstimator, *, ax: Any = None) -> Any:
    """A heat map of the mean scores over C and γ, with the best cell marked.

    Each square shows its best score over ε. Where γ has one value or none, ε takes its axis.
    A square that was not searched is blank, and one whose fits fell short has a cross.

    Parameters
    ----------
    search : SVCCV or SVRCV
        Fitted.
    ax : matplotlib.axes.Axes, optional
    """
    check_is_fitted(search)
    results = getattr(search, "cv_results_", {})
    if not {"param_C", "status"} <= results.keys():
        raise TypeError(f"plot_grid_scores needs a fitted SVCCV or SVRCV; got {search!r}.")
    names = [name for name in _SYMBOLS if f"param_{name}" in results]
    name = next((n for n in names if len(set(results[f"param_{n}"])) > 1), None)
    name = name or next(iter(names), None)
    Cs, columns = _axis(results["param_C"])
    others, rows = _axis(results[f"param_{name}"] if name else [""] * len(columns))
    scores = np.full((len(others), len(Cs)), np.nan)
    np.fmax.at(scores, (rows, columns), results["mean_test_score"])

    ax = axes_or_new(ax)
    image = ax.imshow(scores, origin="lower", aspect="auto")
    ax.figure.colorbar(image, ax=ax, label="mean test score")
    best = search.best_index_
    ax.plot(columns[best], rows[best], "*", color="white", markeredgecolor="black", markersize=14)
    short = ~np.isin(results["status"], ("optimal", "stationary"))
    ax.plot(columns[short], rows[short], "x", color="C3")
    ax.set_xticks(range(len(Cs)), Cs, rotation=45)
    ax.set_yticks(range(len(others)), others)
    ax.set(xlabel="C", ylabel=_SYMBOLS[name] if name else "")
    return ax


def _axis(values: Any) -> tuple[list[str], np.ndarray]:
    """The labels of the distinct values, numbers first and in order, and each value's place."""
    distinct = sorted(set(values), key=lambda value: (isinstance(value, str), value))
    labels = [plain(value) if isinstance(value, str) else f"{value:.3g}" for value in distinct]
    return labels, np.array([distinct.index(value) for value in values])


@public
def plot_path(path: RegularizationPath, *, ax: Any = None) -> Any:
    """The objective against C and, on a second scale, the number of support vectors.

    Parameters
    ----------
    path : RegularizationPath
        As `regularization_path` returns it.
    ax : matplotlib.axes.Axes, optional
    """
    if not isinstance(path, RegularizationPath):
        raise TypeError(f"plot_path needs the result of regularization_path; got {path!r}.")
    order = np.argsort(path.Cs)
    ax = axes_or_new(ax)
    ax.plot(path.Cs[order], path.objectives[order], "o-", color="C0")
    ax.set(xlabel="C", xscale="log", yscale="log" if path.objectives.min() > 0 else "linear")
    ax.set_ylabel("objective", color="C0")
    counts = ax.twinx()
    counts.plot(path.Cs[order], path.n_support[order], "s--", color="C1")
    counts.set_ylabel("support vectors", color="C1")
    return ax
