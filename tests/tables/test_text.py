"""What is judged from text: encodings, types, missing values, empty rows and words."""

import io
import sys
from dataclasses import astuple

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from maxmargin.tables.encode.columns import Findings
from maxmargin.tables.encode.inference import learn_encoding
from maxmargin.tables.options import EncodingOptions, TableOptions
from maxmargin.tables.read import streams
from maxmargin.tables.read.files import read_table, stream_table
from tests.tables.samples import as_csv, as_file, as_xlsx, encoded, table_of
from tests.tables.test_encoding import columns_table

LATIN = ["Zürich", "café", "£5", "€ 12", "“so”", "20°C", "m²", "½", "é", "ÿ"]
OTHERS = ["東京都港区", "Москва", "पानी", "😀", "ไทย"]


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_short_files_in_each_encoding(encoding, monkeypatch):
    random = np.random.default_rng(0)
    for _ in range(60):
        monkeypatch.setattr(streams, "_GROWTH", 2)
        monkeypatch.setattr(streams, "_FIRST_BLOCK", int(random.choice([16, 20, 1 << 14])))
        words = random.choice(LATIN + OTHERS * (encoding != "cp1252"), 2)
        texts = random.choice(["tea", *words], random.choice([1, 3, 40])).tolist()
        text = as_csv([["item", "price"], *([each, 1.5] for each in texts)])
        assert table_of(text.replace("\n", "\r\n").encode(encoding)).texts("item") == texts


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_late_first_accent_in_a_pipe(encoding, monkeypatch):
    class Pipe(io.BytesIO):
        def seekable(self):
            return False

    content = ("a,b\n" + "plain,1\n" * 20_000 + "é,2\n").encode(encoding)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(Pipe(content)))
    assert read_table("-").texts("a")[-1] == "é"


@pytest.mark.parametrize(
    "content",
    [b"a,b\nx,1\n\x81\x8d,2\n", b"a,b\nx,1\ny\0,2" + b"\nx,1" * 9, "a,b\né,1\né".encode()[:-1]],
    ids=["another encoding", "a zero", "cut in a character"],
)
def test_bytes_that_are_no_text_name_the_flag(content):
    with pytest.raises(ValueError, match=r"line 3.*--encoding"):
        table_of(content)


@pytest.mark.parametrize(
    "cell", ["-nan", "-NaN", "NAN", "+nan", "-nan(ind)", "1.#QNAN", "nan(1)", "-inf"]
)
def test_a_file_of_any_size_reads_a_cell_alike(cell):
    def outcome(count):
        cells = [f"{x:.6f}" for x in np.random.default_rng(0).normal(size=count)]
        cells[-count // 4] = cell
        try:
            return np.isnan(table_of("a,b\n" + ",x\n".join([*cells, ""])).numbers("a")).sum()
        except ValueError:
            return "refused"

    assert outcome(80) == outcome(120_000) == ("refused" if cell in ("nan(1)", "-inf") else 1)


@pytest.mark.parametrize("period", [2, 24, 1000])
def test_a_type_does_not_depend_on_a_period_in_the_rows(period):
    rows = np.arange(6000)
    sparse = [row / 8 if row % period == 1 else None for row in rows.tolist()]
    encoding = encoded(columns_table(a=sparse, b=np.sqrt(rows).tolist(), label=rows % 2))[0]
    assert [column.kind for column in encoding.columns] == ["numeric", "numeric"]


@pytest.mark.parametrize(
    ("labels", "x", "expected"),
    [
        (["EU", "NA", "OC"], [1, 2, ""], ("EU", "NA", "OC")),
        (["EU", "NA", "OC"], [1, 2, "NA"], ("EU", "OC")),
        (["no", "NA", "yes"], [1, 2, 4], ("no", "yes")),
    ],
)
def test_na_among_two_letter_codes_is_a_value(labels, x, expected):
    encoding, _, y = encoded(columns_table(x=[*x, 9, 8, 7], label=labels * 2))
    assert encoding.target.labels == expected
    assert len(y) == 2 * len(expected)


def test_flags_keep_their_zeros_and_ones():
    table = columns_table(flag=[0, 1, 0, None, 0], two=[0, 2, 0, 2, 0], label=[0, 1, 0, 1, 1])
    encoding, X, _ = encoded(table)
    assert_array_equal(X[:, 0], [0, 1, 0, 0, 0])
    assert_allclose(X[:, 1].std(), 1)
    assert "not scaled, with the median for missing values: 'flag'." in encoding.describe()[2]


def test_a_weight_counts_as_repeated_rows_do():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "x": np.where(random.random(900) < 0.1, np.nan, random.normal(size=900)),
            "c": [f"c{each}" for each in random.integers(300, size=900)],
            "day": pd.Timestamp("2020") + pd.to_timedelta(random.integers(999, size=900), "D"),
            "say": [f"w{a} w{b}" for a, b in random.integers(40, size=(900, 2))],
            "label": random.normal(size=900),
            "w": random.integers(4, size=900),
        }
    )
    frame.loc[frame.w == 0, ["x", "c", "day", "say"]] = 1e200, "only", pd.Timestamp("1800"), "junk"
    options = {"target": "label", "dates": ("day",), "words": ("say",)}
    weighted, repeated = (
        learn_encoding(table_of(rows.to_csv(index=False)), EncodingOptions(**options, **more))
        for rows, more in [
            (frame, {"weight": "w"}),
            (frame.loc[frame.index.repeat(frame.w)], {"ignore": ("w",)}),
        ]
    )
    ours, theirs = ((*each.columns, each.target) for each in (weighted, repeated))
    assert len(ours) == 5
    for column, expected in zip(ours, theirs, strict=True):
        for value, wanted in zip(astuple(column), astuple(expected), strict=True):
            assert value == (
                wanted if np.asarray(wanted).dtype.kind != "f" else pytest.approx(wanted)
            )


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("a,b\n,\n1,2\n,\n\n3,4\n,\n", {}, [None, 1, None, 3, None]),
        ("a b\n1 2\n \n\n3 4\n", {}, [1, None, 3]),
        ('a\n""\n1\n\n3\n\n', {}, [None, 1, None, 3, None]),
        ("Title,\n,\na,b\n1,2\n,\n3,4\n,\nTotal,6\n,\n", {"footer_rows": 1}, [1, None, 3]),
        ("a\tb\n" + "\t\n" * 90_000 + "1\t2\n" * 90_000, {}, [None] * 90_000 + [1] * 90_000),
        ("a,b\n" + "1,2\n,\n" * 200_000, {}, [1, None] * 200_000),
        (as_xlsx(data=[["a", "b"], [1, 2], [], [None, None], [3, 4]]), {}, [1, None, None, 3]),
    ],
    ids=["columns", "blanks", "one column", "title and footer", "many at first", "large", "xlsx"],
)
def test_rows_of_missing_values_can_keep_their_place(content, options, expected):
    chunks = stream_table(as_file(content), TableOptions(**options), 50_000, every_row=True)
    assert_array_equal(
        np.hstack([chunk.numbers("a") for chunk in chunks]), np.array(expected, float)
    )


@pytest.mark.parametrize("word", ["Average", "Total", "SUM"])
def test_a_value_of_its_column_marks_no_row_of_totals(word):
    def count(content, **options):
        return sum(map(len, stream_table(as_file(content), chunk_cells=3, **options)))

    last = f"a,b,c\n1,Good,5\n,{word},7\n"
    with pytest.raises(ValueError, match="looks like totals"):
        count(last)
    assert count(last, known={"B": ["Good", word.lower()]}) == count(last, known={"b": None}) == 2
    assert count(last.replace("Good", word)) == 2


def test_a_row_of_known_values_is_no_repeat_of_the_header():
    content, known = "home,win\naway,loss\nhome,win\n", {"home": ["home", "away"], "win": ["win"]}
    assert [len(*stream_table(as_file(content), known=each)) for each in (known, {})] == [2, 1]


def test_findings_of_one_kind_are_one_sentence():
    columns = {f"x{at}": [1, 2, None, 7] for at in range(30)}
    table = columns_table(**columns, **{f"k{at}": [3] * 4 for at in range(30)}, label=[0, 1] * 2)
    encoding = encoded(table)[0]
    encoding.features(table, findings := Findings())
    assert len(encoding.describe()) == 3
    assert findings.describe() == [
        "Filled missing values in 'x0', 'x1', 'x2', 'x3', 'x4' and 25 more with the median: "
        "30 cells."
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("मुझे पानी चाहिए।", {"मुझे", "पानी", "चाहिए"}),
        ("பூனை, யானை", {"பூனை", "யானை"}),
        ("كِتَابٌ שָׁלוֹם", {"كِتَابٌ", "שָׁלוֹם"}),
        ("Straße Ünï a", {"strasse", "ünï"}),
        ("iPhone很满意。好", {"iphone", "很", "满", "意", "很满", "满意", "好"}),
        ("ｽｰﾌﾟだ", {"ス", "ー", "プ", "だ", "スー", "ープ", "プだ"}),
        ("ดีมาก", {"ดี", "ม", "า", "ก", "ดีม", "มา", "าก"}),
        ("맛이 좋다", {"맛", "이", "맛이", "좋", "다", "좋다"}),
    ],
)
def test_words_of_any_script(text, words):
    table = columns_table(text=[text, None], label=[0, 1])
    assert set(encoded(table, words=("text",))[0].columns[0].words) == words
