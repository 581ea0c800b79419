"""Parquet, ARFF and data frames keep their own types, missing values and categories."""

import datetime as dt
import decimal
import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from maxmargin.estimators.table_model import features_for
from maxmargin.tables.encode.columns import Findings
from maxmargin.tables.read.files import read_table, stream_table
from tests.tables.samples import as_file, as_xlsx, encoded, table_of

N = 60
X = np.random.default_rng(0).normal(size=N).round(3)
LABEL = np.arange(N) % 2


def parquet(**columns):
    pyarrow.parquet.write_table(pa.table({"label": LABEL} | columns), file := io.BytesIO())
    return file.getvalue()


def folder(path, *parts):
    for number, part in enumerate(parts):
        pyarrow.parquet.write_table(pa.table(part), path / f"part.{number}.parquet")
    return read_table(path)


def arff(*attributes, rows, more=""):
    header = "".join(f"@attribute {each}\n" for each in attributes)
    return f"@relation r\n{header}{more}@data\n" + "\n".join(rows) + "\n"


@pytest.mark.parametrize(
    "values",
    [("NA", "null", "?"), ("1", "01", "1.0"), ("1,5", "2,5", "(7)"), ("a", " a", "a ")],
    ids=repr,
)
def test_strings_stay_as_they_are(values):
    cells = [*values, None] * (N // 4)
    quoted = ["?" if cell is None else f"'{cell}'" for cell in cells]
    rows = [f"{cell},{cell}" for cell in quoted]
    for content in (parquet(c=cells, label=cells), arff("c string", "label string", rows=rows)):
        encoding, features, y = encoded(table_of(content))
        assert sorted(encoding.target.typed_labels()) == sorted(values)
        assert_array_equal(encoding.target.decode(y), [*values] * (N // 4))
        assert encoding.columns[0].categories == tuple(sorted(values))
        assert_array_equal(features.sum(axis=0), [N // 4] * 3)


def test_strings_that_look_like_times_dates_or_numbers_are_categories():
    columns = {
        name: [form.format(row % 12 + 1) for row in range(N)]
        for name, form in [("ratio", "{}:30"), ("version", "1.{}.10"), ("size", "{}")]
    }
    encoding = encoded(table_of(parquet(**columns)))[0]
    assert [column.kind for column in encoding.columns] == ["categorical"] * 3
    assert encoded(table_of(parquet(**columns)), numeric=("size",))[0].columns[2].kind == "numeric"


def test_an_unseen_code_is_no_spelling_of_a_known_one():
    encoding = encoded(table_of(parquet(code=["7", "8"] * (N // 2))))[0]
    assert not encoding.features(table_of(parquet(code=["007"] * N)), Findings()).any()
    assert_array_equal(encoding.features(table_of("code\n7.0\n"), Findings()), [[1, 0]])


def test_the_missing_flag_still_names_a_missing_value():
    table = table_of(parquet(x=X, label=["NA", "a", "b"] * (N // 3)), missing=("NA",))
    assert encoded(table)[0].target.labels == ("a", "b")


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_named_missing_value_is_rounded_as_its_column_was(dtype):
    table = table_of(parquet(x=np.array([-999.9, 1] * (N // 2), dtype)), missing=("-999.9",))
    assert_array_equal(table.numbers("x")[:2], [np.nan, 1])
    assert table.texts("x")[:2] == ["", "1"]


def test_the_categories_of_pandas_stay_categories():
    frame = pd.DataFrame({"k": pd.Categorical(np.arange(N) % 3), "label": pd.Categorical(X)})
    encoding = encoded(table_of(frame.to_parquet()))[0]
    assert encoding.columns[0].categories == ("0", "1", "2")
    assert_array_equal(encoding.target.typed_labels(), np.unique(X))


def test_repeated_strings_keep_their_rows_across_batches_and_row_groups(monkeypatch):
    monkeypatch.setattr("maxmargin.tables.read.parquet._BATCH_CELLS", 1)
    texts = ["b", None, "a"] * 200 + ["c"] * 600 + [None] * 600 + ["a", "d"] * 300
    pyarrow.parquet.write_table(pa.table({"x": texts}), file := io.BytesIO(), row_group_size=800)
    table = read_table(io.BytesIO(file.getvalue()))
    assert table.texts("x") == [text or "" for text in texts]
    assert all(len(set(own.codes)) == len(own.cells) for own in table.column("x").pieces)
    assert not table.column("x").is_nominal


def test_decimals_and_durations_are_quantities():
    seconds = np.arange(N) * 7000.5 - 90_000
    table = table_of(
        parquet(
            price=[decimal.Decimal(f"{x:.3f}") for x in X],
            stay=pd.to_timedelta(seconds, "s"),
            key=pa.array([decimal.Decimal(10**20 + row) for row in range(N)], pa.decimal128(38)),
        )
    )
    assert_array_equal(encoded(table, scale=False, ignore=("key",))[1], np.c_[X, seconds])
    assert len(set(table.texts("key"))) == N


@pytest.mark.parametrize(
    ("parts", "texts", "dtype"),
    [
        (([1, 2], [3.5, None]), ["1", "2", "3.5", ""], "real"),
        ((pa.array([None, None], pa.float64()), ["NA", "07"]), ["", "", "NA", "07"], "string"),
        ((pa.array([None], pa.float64()), [dt.date(2024, 3, 1)]), ["", "2024-03-01"], "date"),
        ((np.int8([1]), [2**60 + 1]), ["1", str(2**60 + 1)], "integer"),
        ((pa.array([], pa.string()), [1.5]), ["1.5"], "real"),
        (([True], [5]), ["True", "5"], "string"),
    ],
)
def test_each_file_of_a_folder_keeps_its_values(parts, texts, dtype, tmp_path):
    first, second = parts
    table = folder(
        tmp_path, {"a": first, "b": [1] * len(first)}, {"b": [2] * len(second), "a": second}
    )
    assert (table.texts("a"), table.column("a").dtype) == (texts, dtype)


@pytest.mark.parametrize(
    "values",
    [
        ["01", "1", "NA", None],
        ["a/b", "x=y", "é %20"],
        ["1", "2"],
        [1, 20],
        [0.5, 2.0],
        [True, False],
    ],
    ids=repr,
)
def test_partitions_keep_their_values_and_their_type(values, tmp_path):
    frame = pd.DataFrame({"label": values, "x": X[: len(values)]})
    frame.to_parquet(tmp_path / "table", partition_cols=["label"])
    table = read_table(tmp_path / "table")
    encoding, features, y = encoded(table, scale=False, task="classification")
    found = zip(features[:, 0].tolist(), encoding.target.typed_labels()[y].tolist(), strict=True)
    assert repr(sorted(found)) == repr(
        sorted(frame.dropna()[["x", "label"]].itertuples(False, None))
    )
    assert table.names == ["label", "x"]


@pytest.mark.parametrize(
    "values",
    [
        pd.period_range("2020", periods=3, freq="M"),
        pd.date_range("2020-01-01 03:00", periods=3),
        np.float32([0.1, 0.2, 0.7]),
        np.array([True, False, True]),
    ],
    ids=["periods", "timestamps", "float32", "booleans"],
)
def test_a_category_is_known_in_the_spelling_of_each_writer(values):
    frame = pd.DataFrame({"c": values[np.arange(N) % 3], "label": LABEL})
    encoding, expected, _ = encoded(table_of(frame.to_parquet()), categorical=("c",))
    assert_array_equal(features_for(encoding, frame), expected)
    frame = frame.astype({"c": int}) if values.dtype == bool else frame
    text = frame.to_csv(
        date_format="%Y-%m" if values.dtype == "period[M]" else "%Y-%m-%dT%H:%M:%S.%f"
    )
    assert_array_equal(encoding.features(table_of(text), Findings()), expected)


@pytest.mark.parametrize(
    "labels", [pd.date_range("2020", periods=2).to_numpy(), np.uint64([1, 2**63 + 1])], ids=repr
)
def test_labels_keep_rarer_types(labels):
    target = encoded(table_of(parquet(x=X, label=labels[LABEL])), task="classification")[0].target
    assert target.typed_labels().dtype.kind == labels.dtype.kind
    assert_array_equal(target.typed_labels(), labels)


def test_a_delta_table_is_refused(tmp_path):
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(ValueError, match="Delta table"):
        folder(tmp_path, {"a": [1]})


def twice():
    table = pa.table([X, X, X, LABEL], names=["x", "odd", "odd", "label"])
    pyarrow.parquet.write_table(table, file := io.BytesIO())
    return file.getvalue()


PLAIN = [f"{x},{{}},{label}" for x, label in zip(X, LABEL, strict=True)]
UNREADABLE = {
    "lists": lambda: parquet(x=X, odd=[[1, 2]] * N),
    "records": lambda: parquet(odd=[{"x": 1}] * N, x=X),
    "maps": lambda: parquet(x=X, odd=pa.array([[("a", 1)]] * N, pa.map_(pa.string(), pa.int8()))),
    "tensors": lambda: parquet(
        x=X, odd=pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((N, 2)))
    ),
    "endless dates": lambda: parquet(x=X, odd=pa.array([2**62] * N, pa.timestamp("us"))),
    "two of one name": twice,
    "two of one name in text": lambda: "x,odd,odd,label\n" + "\n".join(PLAIN).replace("{}", "1,2"),
    "formulas": lambda: as_xlsx(
        data=[["x", "odd", "label"], *zip(X, ["=A2"] * N, LABEL.tolist(), strict=True)]
    ),
    **{
        name: lambda kind=kind, cell=cell: arff(
            "x real", f"odd {kind}", "label {0,1}", rows=[row.format(cell) for row in PLAIN]
        )
        for name, kind, cell in [
            ("relations", "relational\n@attribute z real\n@end odd", "'1\\n2'"),
            ("undeclared values", "{a,b}", "c"),
            ("dates in another format", "date", "yesterday"),
        ]
    },
}


@pytest.mark.parametrize("kind", UNREADABLE)
def test_any_column_can_be_ignored_and_none_is_misread(kind):
    table = table_of(UNREADABLE[kind]())
    encoding, features, _ = encoded(table, ignore=("odd",), scale=False)
    assert_array_equal(features[:, 0], X)
    assert_array_equal(encoding.features(table, Findings()), features)
    with pytest.raises(ValueError, match=r"'odd'|column 2"):
        encoded(table)


@pytest.mark.parametrize(
    ("rest", "texts"),
    [
        ("1,yes % a remark, 'open\n2 , no", ["yes", "no"]),
        ("1 yes\n\t2\t,,no,", ["yes", "no"]),
        ("1,'?'\n2,?", ["?", ""]),
        ("{0 1} % first\n{0 2,1 'n\\157'}", ["yes", "no"]),
        ('1,"5% {x}"\n2,<null>', ["5% {x}", ""]),
        ("1, not sure\n2,yes", ["not sure", "yes"]),
    ],
)
def test_the_words_of_arff(rest, texts):
    header = "@RELATION r % made up\n@Attribute x Real[0, 9]\n"
    header += "@attribute 'a c'{yes no,'?', '5% {x}', not sure} {0.5} % weighted\n@data % rows\n"
    table = table_of(header + rest)
    assert (table.numbers("x").tolist(), table.texts("a c")) == ([1, 2], texts)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1", "1 values for 2"),
        ("1,'a", "not closed"),
        ("{2 1}", "no attribute"),
        ("1,a,{-1}", "weight"),
    ],
)
def test_a_broken_row_of_arff_is_named(row, message):
    with pytest.raises(ValueError, match=f"line 5.*{message}"):
        table_of(arff("x real", "c string", rows=[row]))


def test_rows_of_arff_bring_their_weights():
    rows = ["1,a", "2,b, {3}", "{0 6}, {0.5}", "99,b,{0}"]
    content = arff("x real", "label {a,b}", rows=rows)
    assert table_of(content).weights(None).tolist() == [1, 3, 0.5, 0]
    assert encoded(table_of(content))[0].columns[0].center == pytest.approx(10 / 4.5)
    assert list(stream_table(as_file(content), chunk_cells=6))[-1].weights(None).tolist() == [
        0.5,
        0,
    ]
    assert table_of(arff("x real", "label {a,b}", rows=rows[:1])).weights(None) is None


def test_keel_names_the_inputs():
    rows = [f"{x}, {2 * x}, {3 * x}, {4 * x}" for x in X]
    attributes = (f"{name} real [-9.0, 9.0]" for name in ("a", "spare", "other", "label"))
    table = table_of(arff(*attributes, rows=rows, more="@inputs a\n@outputs other, label\n"))
    assert encoded(table)[0].column_names == ["a"]


@pytest.mark.parametrize(
    ("declared", "form"),
    [
        ("", "%Y-%m-%dT%H:%M:%S"),
        ("yy-MM-dd", "%y-%m-%d"),
        ("MM/dd/yyyy", "%m/%d/%Y"),
        ("yyyy.dd.MM", "%Y.%d.%m"),
        ("\"EEE, d MMM ''yy 'at' h a\"", "%a, %d %b '%y at %I %p"),
        ("M/d/y", "%m/%d/%y"),
        ("yyyy-MM-dd", "%Y-%m-%d 00:00:00.0"),
        ("'dd MMM yyyy zzz'", "%d %B %Y 00:00 PST"),
        ("ddMMyyHHmm", "%d%m%y%H%M"),
    ],
)
def test_arff_dates_are_read_by_their_declared_format(declared, form):
    days = [dt.datetime(1950 + row // 2, 1 + row % 12, 1 + row % 7) for row in range(N)]
    rows = [f'"{day:{form}}",{label}' for day, label in zip(days, LABEL, strict=True)]
    table = table_of(arff(f"day date {declared}", "label {0,1}", rows=rows))
    encoding, features, _ = encoded(table, dates=("day",))
    column = encoding.columns[0]
    expected = [(day - dt.datetime(1970, 1, 1)).days for day in days]
    assert_allclose(features[:, 0] * column.scale + column.center, expected, atol=1e-6)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "library", ["pandas", "nullable", "arrow-backed", "polars", "arrow", "numpy"]
)
def test_data_frames_of_each_library_give_the_files_features(library):
    def with_missing(values):
        return pd.Series(values).where(np.arange(N) != 3)

    frame = pd.DataFrame(
        {
            "x": with_missing(X),
            "key": with_missing(pd.array(2**60 + LABEL, "Int64")),
            "region": with_missing(np.array(["NA", "EU"])[LABEL]),
            "when": with_missing(pd.date_range("2020-01-01", periods=N, freq="77h", unit="ns")),
            "stay": with_missing(pd.to_timedelta(np.arange(N) * 1e4, "s").as_unit("ns")),
            "tags": [[1, 2]] * N,
            "label": LABEL,
        }
    )
    options = {"dates": ("when",), "categorical": ("key",), "ignore": ("tags",)}
    encoding, expected, _ = encoded(table_of(frame.to_parquet()), **options)
    assert expected.shape[1] == 1 + 3 + 3 + 3 + 1
    arrays = {name: frame[name].to_numpy() for name in frame}
    arrays["key"] = np.ma.array(2**60 + LABEL, mask=np.arange(N) == 3)
    given = {
        "pandas": lambda: frame,
        "nullable": frame.convert_dtypes,
        "arrow-backed": lambda: pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype),
        "polars": lambda: pytest.importorskip("polars").from_pandas(frame),
        "arrow": lambda: pa.table(frame),
        "numpy": lambda: arrays,
    }[library]()
    assert_array_equal(features_for(encoding, given), expected)
