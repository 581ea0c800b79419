"""Rewrites a section's tables in the manual, and its headline in the README beside that folder.

Each text stands between two comments, which no reader of the page sees:

    <!-- benchmark: SECTION -->
    <!-- end of benchmark -->
"""

from __future__ import annotations

import re
from pathlib import Path

from benchmarks.bench import write_whole

_START = "<!-- benchmark: {} -->"
_END = "<!-- end of benchmark -->"


def page_of(docs: Path, name: str) -> Path:
    """Return the page with a text's place. Raise `LookupError` unless there is one place."""
    pages, place = [*docs.glob("*.md"), *docs.parent.glob("README.md")], _place(name)
    found = [page for page in pages for _ in place.finditer(page.read_text("utf-8"))]
    if len(found) != 1:
        raise LookupError(
            f"The pages in {docs} and the README must have {_START.format(name)} and then {_END} "
            f"once, not {len(found)} times."
        )
    return found[0]


def headline_of(section: str) -> str:
    """Return the name of the place for a section's headline."""
    return f"{section}, headline"


def replace_text(docs: Path, name: str, text: str) -> None:
    page = page_of(docs, name)
    marked = f"{_START.format(name)}\n\n{text}\n{_END}"
    write_whole(page, _place(name).sub(lambda _: marked, page.read_text("utf-8")))


def _place(name: str) -> re.Pattern[str]:
    """Match both comments and the text between. A lost end must not swallow the next section."""
    return re.compile(f"^{_START.format(name)}$(?:(?!<!--).)*{_END}", re.MULTILINE | re.DOTALL)
