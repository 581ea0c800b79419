"""The charts of Shapley values."""

import numpy as np
import pandas as pd
import pytest

from maxmargin.plots import plot_contributions, plot_importance

Figure = pytest.importorskip("matplotlib.figure").Figure


def bars(ax):
    ax.figure.draw_without_rendering()
    labels = [label.get_text() for label in ax.get_yticklabels()]
    return dict(zip(labels, [bar.get_width() for bar in ax.patches], strict=True))


def test_importance_is_the_mean_magnitude_over_rows_and_outputs():
    values = np.array([[[1, -3], [0, 0], [4, 4]], [[-1, 3], [1, 1], [-4, 4]]])
    frame = pd.DataFrame(columns=["$a^{$", "b", "c"])
    found = bars(plot_importance(values, frame, top=2, ax=Figure().subplots()))
    assert list(found.items()) == [("c", 4), ("$a^{$", 2)]


def test_a_row_shows_its_cells_and_sums_the_rest():
    row = pd.Series({"age": 41.23456, "job": "clerk", "x": 0, "y": 1})
    found = bars(plot_contributions([1, -2, 0.25, 0.5], row, top=2, ax=Figure().subplots()))
    assert list(found.items()) == [("job = clerk", -2), ("age = 41.23", 1), ("2 others", 0.75)]


def test_shapes_that_do_not_match_are_refused():
    with pytest.raises(ValueError, match="one row and one output"):
        plot_contributions(np.zeros((2, 3)))
    with pytest.raises(ValueError, match="3 values in a row, and 1 columns"):
        plot_importance(np.zeros((2, 3)), ["a"])
