"""Rows in memory get the same features and messages, however many come at once and in any form."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from maxmargin._arrays import dense
from maxmargin.tables import frames
from maxmargin.tables.encode.columns import CategoricalColumn, Findings, NumericColumn
from maxmargin.tables.encode.encoding import TableEncoding
from maxmargin.tables.encode.times import TimeColumn
from maxmargin.tables.encode.warps import Warp, WarpSet
from maxmargin.tables.frames import column_of, table_of
from maxmargin.tables.table import Table

LONG = 2**53
FRAME = pd.DataFrame(
    {
        "word": ["a", "B ", None, "?", "NA", "new", " c", "gone"],
        "padded": ["a ", "a", " a", "b ", " NA", "NA ", " ", " gone"],
        "x": [1.5, np.nan, -999, 0, 2, np.inf, 1e308, 3],
        "single": np.float32([0.1, -999.9, 1, 2, 3, 4, 5, 6]),
        "code": [1, 2, LONG, LONG + 1, 3, -999, 1, 1],
        "count": pd.array([1, None, 3, LONG + 1, 5, 6, 7, 8], "Int64"),
        "flag": [True, False] * 4,
        "answer": [True, False] * 4,
        "spelled": ["1", " 2 ", "1_0", "nan", "true", "3%", "4", "5"],
        "kind": pd.Categorical([1, 2, None, 3] * 2),
        "unused dates": pd.date_range("2024", periods=8),
        "unused months": pd.period_range("2024-01", periods=8, freq="M"),
        "unused lists": [[1]] * 8,
        "clock": ["01:30", None, *["12:00"] * 6],
    }
)


def encoding_of(names, *, automatic, n_unused):
    unused = tuple(f"unused {at}" for at in range(n_unused))
    columns = (
        CategoricalColumn("word", ("", "a", "b", "NA", " c", "gone", *unused)),
        CategoricalColumn("padded", ("", "a", "a ", "b", " NA", "gone")),
        NumericColumn("x", 1.0, 0.25, 7.0, has_indicator=True),
        NumericColumn("single", 0.0, 3.0, 1.0),
        CategoricalColumn("code", ("1", "2", str(LONG), "-999"), has_indicator=True),
        *(NumericColumn(name, 0.5, 2.0, 0.0) for name in ("count", "flag", "spelled")),
        CategoricalColumn("answer", ("False", "True")),
        CategoricalColumn("kind", ("1", "2")),
        TimeColumn("clock"),
    )
    chosen = tuple(column for column in columns if column.name in names)
    return TableEncoding(chosen, None, None, (), True, ("-999.0", "-999.9", "gone"), automatic)


def outcome(encoding, table):
    try:
        features = encoding.features(table, findings := Findings())
    except ValueError as error:
        return str(error)
    return dense(features).tolist(), findings.describe()


@pytest.mark.parametrize(("automatic", "n_unused"), [(False, 0), (True, 0), (True, 300)])
@pytest.mark.parametrize("names", [list(FRAME), ["x", "single", "code"], ["count", "code"]])
def test_columns_read_together_give_what_each_gives_by_itself(names, automatic, n_unused):
    encoding = encoding_of(names, automatic=automatic, n_unused=n_unused)
    for rows in [*([row] for row in range(8)), [0, 1], [0, 1, 7] * 50]:
        frame = FRAME[names].iloc[rows]
        for X in (frame, frame.to_dict("list"), frame.to_dict("records")):
            together = table_of(X)
            columns = frame if X is frame else frame.to_dict("list")
            apart = [column_of(columns[name]) for name in names]
            expected = outcome(encoding, Table(together.origin, names, apart, together.lines))
            assert outcome(encoding, together) == expected


@pytest.mark.parametrize("n_unused", [0, 300])
def test_one_row_has_the_features_and_the_messages_in_the_order_of_its_columns(n_unused):
    encoding = encoding_of(["word", "x", "code"], automatic=False, n_unused=n_unused)
    assert encoding.is_sparse == bool(n_unused)
    features, messages = outcome(encoding, table_of({"code": 2, "x": None, "word": "new"}))
    assert features == [[0] * (6 + n_unused) + [24, 1] + [0, 1, 0, 0, 0]]
    assert [message.split()[0] for message in messages] == ["Unseen", "Filled"]


def test_a_row_of_plain_values_is_read_without_converting_a_column(monkeypatch):
    names = ["word", "x", "code", "count", "flag", "answer", "kind"]
    monkeypatch.setattr(frames, "column_of", None)
    features, _ = outcome(encoding_of(names, automatic=True, n_unused=0), table_of(FRAME[:1]))
    assert features == [[0, 1, 0, 0, 0, 0, 2, 0, 1, 0, 0, 0, 0, 0.25, 0.25, 0, 1, 1, 0]]


def test_a_later_frame_may_have_its_columns_in_another_order():
    encoding, row = encoding_of(list(FRAME), automatic=False, n_unused=0), FRAME[:1]
    assert outcome(encoding, table_of(row)) == outcome(encoding, table_of(row.iloc[:, ::-1]))
    assert "lacks 'x'" in outcome(encoding, table_of(row.drop(columns="x")))


@pytest.mark.parametrize("labels", [["a", "b"], ["a", None], [3, 1.5], [("a", "b"), ("a", "c")]])
def test_a_frame_is_read_whatever_its_labels(labels):
    frame = pd.DataFrame([[1.0, 2.0]], columns=pd.Index(labels))
    table = table_of(frame)
    assert table.names == tuple(map(str, frame.columns))
    assert [table.numbers(name).item() for name in table.names] == [1, 2]


def test_a_row_may_lie_in_any_chunk_of_its_strings():
    parts = [pd.DataFrame({"word": pd.array(own, "string")}) for own in ([], ["a"], ["b"])]
    encoding, frame = encoding_of(["word"], automatic=False, n_unused=0), pd.concat(parts)
    assert outcome(encoding, table_of(frame[1:])) == outcome(encoding, table_of({"word": "b"}))
    assert outcome(encoding, table_of(frame[:1])) == outcome(encoding, table_of({"word": "a"}))


def test_warps_of_any_lengths_interpolate_as_numpy_does():
    random = np.random.default_rng(0)
    knots = [np.sort(random.normal(size=count)) for count in (1, 2, 13, 40, 300)]
    warps = [Warp(at, tuple(own), tuple(np.sin(own))) for at, own in enumerate(knots, 1)]
    X = np.r_[3 * random.normal(size=(200, 7)), np.concatenate(knots)[:, None].repeat(7, axis=1)]
    expected = X.copy()
    for warp in warps:
        expected[:, warp.feature] = np.interp(X[:, warp.feature], warp.knots, warp.levels)
    assert np.abs(WarpSet(warps)(X) - expected).max() < 1e-15
    assert_array_equal(WarpSet(warps)(X[:1]), WarpSet(warps)(X)[:1])
