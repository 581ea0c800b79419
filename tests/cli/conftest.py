from pathlib import Path

import pytest

from maxmargin.cli.main import main


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command line in a scratch folder. Words that hold spaces follow the line."""
    monkeypatch.chdir(tmp_path)

    def run(line, *words, status=0):
        code = main([*line.split(), *map(str, words)])
        captured = capsys.readouterr()
        assert "error: unexpected" not in captured.err
        assert status is None or code == status, captured.err
        assert code == 0 or captured.err.count("maxmargin: error:") == 1
        return captured

    return run


@pytest.fixture
def real_data():
    folder = Path(__file__).resolve().parents[3] / "shared" / "data" / "text"
    if not folder.is_dir():
        pytest.skip("needs the data in ../shared")
    return folder
