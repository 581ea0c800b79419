import csv
import errno
import os
import stat

import numpy as np
import openpyxl
import pytest
from numpy.testing import assert_allclose

from maxmargin._atomic import atomic_write
from maxmargin.tables.read.files import read_table
from maxmargin.tables.writing import write_table

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs pipes, links and modes")


@pytest.mark.parametrize("suffix", ["csv", "tsv", "csv.gz", "tsv.xz", "parquet", "XLSX"])
def test_chunks_come_back_as_one_table(tmp_path, suffix):
    labels = ["-1", "+1", "007", 'a,"b"\tc', "<=50K", "é"]
    scores = np.random.default_rng(0).normal(size=6)
    chunks = ([np.array(labels[i : i + 2], dtype=object), scores[i : i + 2]] for i in (0, 2, 4))
    write_table(path := tmp_path / f"résultat.{suffix}", ["label", "score"], chunks)
    table = read_table(path)
    assert table.texts("label") == labels
    # A workbook keeps 16 digits.
    assert_allclose(table.numbers("score"), scores, rtol=1e-15 if suffix == "XLSX" else 0)


def test_csv_text_cannot_become_a_formula(tmp_path):
    risky = ["=1+1", "@SUM(A1)", "-1+A1", "+cmd", " =1", "\t=1"]
    numbers = ["-1", "+1", "-2.5e-3", "-1,5"]
    write_table(path := tmp_path / "out.csv", ["=name"], [[[*risky, "a;=1", *numbers]]])
    header, *cells = (row[0] for row in csv.reader(path.read_text().splitlines()))
    assert all(cell.startswith("'") for cell in [header, *cells[: len(risky)]])
    assert cells[len(risky) :] == ["a;'=1", *numbers]


def test_xlsx_text_stays_text_and_numbers_are_numbers(tmp_path):
    write_table(path := tmp_path / "out.xlsx", ["=name"], [[["=1+1", "#N/A", "-1"]]])
    cells = [(cell.value, cell.data_type) for cell in openpyxl.load_workbook(path).active["A"]]
    assert cells == [("=name", "s"), ("=1+1", "s"), ("#N/A", "s"), (-1, "n")]


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
def test_a_failure_halfway_keeps_the_old_file(tmp_path, suffix, failure):
    def chunks():
        yield [["a"]]
        raise failure

    (path := tmp_path / f"out.{suffix}").write_text("old")
    with pytest.raises(failure):
        write_table(path, ["label"], chunks())
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_a_full_disk_keeps_the_old_file(tmp_path, monkeypatch):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", no_space)
    (path := tmp_path / "model").write_text("old")
    with pytest.raises(OSError, match=r"No space.*model"), atomic_write(path) as file:
        file.write(b"new")
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


@posix_only
def test_links_and_permissions_survive(tmp_path):
    (real := tmp_path / "real").touch(0o600)
    (link := tmp_path / "link").symlink_to(real)
    with atomic_write(link) as file:
        file.write(b"new")
    assert link.is_symlink()
    assert (real.read_text(), stat.S_IMODE(real.stat().st_mode)) == ("new", 0o600)


@posix_only
def test_a_pipe_is_written_not_replaced(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_table(path, ["label"], [[["a"]]])
        assert reader.read() == b"label\na\n"
    assert path.is_fifo()


@pytest.mark.parametrize("name", ["-", "/dev/stdout"])
def test_standard_output(name, capsys):
    write_table(name, ["label"], [[["a"]]])
    assert capsys.readouterr().out == "label\na\n"


def test_csv_is_not_passed_off_as_another_format(tmp_path):
    with pytest.raises(ValueError, match=r"cannot write \.json"):
        write_table(tmp_path / "out.json", ["label"], [[["a"]]])
    assert not list(tmp_path.iterdir())


def test_gzip_does_not_record_the_temporary_name(tmp_path):
    write_table(path := tmp_path / "out.csv.gz", ["label"], [[["a"]]])
    assert b".tmp" not in path.read_bytes()
