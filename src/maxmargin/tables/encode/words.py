"""A column of free text as TF-IDF weights. Commands predict without scikit-learn, so it is ours."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import scipy.sparse as sp

from maxmargin._arrays import row_squares
from maxmargin._require import require
from maxmargin._types import Data
from maxmargin.tables.cells import fold, quote
from maxmargin.tables.encode.columns import Findings
from maxmargin.tables.table import Table

_WORD = re.compile(r"\w\w+")
_MOST_WORDS = 20_000


def _words(text: str) -> list[str]:
    return _WORD.findall(fold(text))


@dataclass(frozen=True)
class WordsColumn:
    """A feature for each word: its count times its rarity, with each row brought to length 1."""

    kind: ClassVar[str] = "words"
    name: str
    words: tuple[str, ...]
    rarities: tuple[float, ...]

    def __post_init__(self) -> None:
        is_matched = 0 < len(set(self.words)) == len(self.words) == len(self.rarities)
        require(
            is_matched and 0 < min(self.rarities) <= max(self.rarities) < 1e3,
            "needs a rarity for each word",
        )

    @classmethod
    def learned(cls, table: Table, name: str) -> "WordsColumn":
        (codes, texts), rows = table.categories(name), Counter[str]()
        for text, count in zip(texts, np.bincount(codes).tolist(), strict=True):
            rows.update(dict.fromkeys(_words(text), count))
        if not rows:
            raise ValueError(
                f"{table.origin.name}: {quote(name)} holds no words; leave out --words"
            )
        words = sorted(sorted(rows, key=lambda word: (-rows[word], word))[:_MOST_WORDS])
        rarities = 1 + np.log((1 + len(table)) / (1 + np.array([rows[word] for word in words])))
        return cls(name, tuple(words), tuple(rarities.tolist()))

    @property
    def feature_names(self) -> list[str]:
        return [f"{self.name}:{word}" for word in self.words]

    def encode(self, table: Table, findings: Findings) -> Data:
        (codes, texts), places = (
            table.categories(self.name),
            {w: at for at, w in enumerate(self.words)},
        )
        found = [[places[word] for word in _words(text) if word in places] for text in texts]
        columns = np.array([place for own in found for place in own], dtype=np.int32)
        parts = np.array(self.rarities)[columns], columns, np.cumsum([0, *map(len, found)])
        weights = sp.csr_array(parts, shape=(len(texts), len(self.words)))
        weights.sum_duplicates()
        weights.data /= np.sqrt(row_squares(weights)).repeat(counts := np.diff(weights.indptr))
        findings.add(f"No known word in {quote(self.name)}", int((counts[codes] == 0).sum()))
        return weights[codes]
