"""The Python blocks of each page run, top to bottom. A block marked `py` is a fragment."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CODE = {
    page.name: "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
}
NEEDS = {"gpu.md": "torch"}


@pytest.mark.parametrize("page", [page for page, code in CODE.items() if code])
def test_code_runs(page, tmp_path):
    if page in NEEDS:
        pytest.importorskip(NEEDS[page])
    # Through a file read by -c, so that the processes a page spawns do not run it again.
    (tmp_path / "page.py").write_text(CODE[page], "utf-8")
    command = [sys.executable, "-c", "exec(open('page.py', encoding='utf-8').read())"]
    environment = {**os.environ, "MPLBACKEND": "Agg"}
    done = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr[-3000:]
