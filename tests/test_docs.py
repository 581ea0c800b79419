"""The manual reads in a clone: its code runs, its links lead somewhere, and it is current."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.manual import headline_of, page_of
from benchmarks.sections import HEADLINES, SECTIONS
from tests import reference_page
from tests.test_surface import PUBLIC

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def code(page):
    """Return the page's `python` blocks as one program. A block marked `py` is a fragment."""
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)


def anchors(page):
    """Return the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", list(filter(code, PAGES)), ids=lambda page: page.name)
def test_code_runs(page, tmp_path):
    # Through a file read by -c, so that the processes a page spawns do not run it again.
    (tmp_path / "page.py").write_text(code(page), "utf-8")
    command = [sys.executable, "-c", "exec(open('page.py', encoding='utf-8').read())"]
    environment = {**os.environ, "MPLBACKEND": "Agg"}
    done = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr[-3000:]


@each_page
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.is_file()
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@each_page
def test_the_source_files_that_a_page_names_exist(page):
    paths = re.findall(r"`([\w/]+/\w+\.(?:py|hpp|cpp|txt))`", prose(page))
    folders = [ROOT, ROOT / "src", ROOT / "src/maxmargin"]
    assert [path for path in paths if not any((each / path).exists() for each in folders)] == []


@each_page
def test_no_text_shows_only_on_the_site(page):
    assert re.findall(r"^\s*(?:--8<--|:::|!!!).*", page.read_text("utf-8"), re.M) == []


@pytest.mark.parametrize("contents", ["README.md", "zensical.toml"])
def test_the_contents_list_every_page(contents):
    listed = re.findall(r"[\w-]+\.md", (ROOT / contents).read_text("utf-8"))
    assert {page.name for page in DOCS.glob("*.md")} <= set(listed)


def test_the_manual_has_one_place_for_each_benchmark_and_for_no_other():
    marked = {
        section: page
        for page in PAGES
        for section in re.findall(r"^<!-- benchmark: (.*) -->$", page.read_text("utf-8"), re.M)
    }
    names = [*SECTIONS, *map(headline_of, HEADLINES)]
    assert marked == {name: page_of(DOCS, name) for name in names}


def test_the_reference_is_current():
    assert reference_page.PAGE.read_text("utf-8") == reference_page.text(), "Run `make reference`."


def test_the_reference_has_every_public_name_once():
    headings = re.findall(r"^### (.*)", reference_page.text(), re.M)
    assert sorted(headings) == sorted(name.rpartition(".")[2] for name in PUBLIC)
