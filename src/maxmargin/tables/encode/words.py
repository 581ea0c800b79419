"""The TF-IDF encoder for free text, written here because commands predict without scikit-learn."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
import scipy.sparse as sp

from maxmargin._arrays import row_squares
from maxmargin._idioms import lazy, require
from maxmargin._types import Data, Floats
from maxmargin.tables.cells import fold, quote
from maxmargin.tables.encode.columns import Findings
from maxmargin.tables.table import Table

#: A word of at least two letters or digits.
_LETTERS = re.compile(r"\w\w+")
#: Scripts that put no spaces between words, and Korean, which joins its particles to them.
_UNSPACED = r"[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Hangul}\p{Line_Break=SA}]"
#: The vocabulary keeps at most this many words, those of highest document frequency.
_MAX_WORDS = 20_000
#: Free text has at least this many words on average. Fewer suggest a name or a code.
_MIN_MEAN_WORDS = 3
#: At least this fraction of its words occur in another text too.
_MIN_SHARED_FRACTION = 0.2
#: Free text is recognized from about this many distinct texts.
_SAMPLE_TEXTS = 1000


def _runs_of_letters(text: str) -> list[str]:
    """Split `text` into case-folded runs of two or more letters or digits."""
    return _LETTERS.findall(fold(text))


def _unicode_words(text: str) -> list[str]:
    """Split `text` into words, keeping combining marks such as vowel signs within a word.

    A script without spaces gives its single characters and their bigrams.
    """
    if text.isascii():
        return _runs_of_letters(text)
    run, character = _unicode_patterns()
    words = []
    for unspaced, word in run.findall(fold(text)):
        characters = character.findall(unspaced) if unspaced else []
        words += [word] if word else [*characters, *map("".join, pairwise(characters))]
    return words


@cache
def _unicode_patterns() -> tuple[Any, Any]:
    """Compile the patterns for a run of text and for one grapheme, with the `regex` package.

    Python's `re` knows no scripts, and ends a word at a vowel sign.
    """
    import regex

    run = rf"((?:[\w&&{_UNSPACED}]\p{{M}}*)+)|([\w--{_UNSPACED}]{{2,}})"
    return regex.compile(run, regex.VERSION1), regex.compile(r"\X")


def is_free_text(texts: list[str]) -> bool:
    """Return whether distinct texts are phrases that share words, and not names or codes."""
    texts = sorted(filter(None, texts))
    texts = texts[:: len(texts) // _SAMPLE_TEXTS + 1]
    # An address or a UUID has several runs of letters too, but no spaces.
    phrases = [_unicode_words(text) for text in texts if " " in text or not text.isascii()]
    counts = Counter(word for phrase in phrases for word in set(phrase))
    n_shared = sum(count for count in counts.values() if count > 1)
    is_long = sum(map(len, phrases)) >= _MIN_MEAN_WORDS * len(texts)
    return is_long and n_shared > _MIN_SHARED_FRACTION * counts.total()


#: The tokenizers, by the name that a saved model stores.
_TOKENIZERS = {"letters": _runs_of_letters, "unicode": _unicode_words}


@dataclass(frozen=True)
class WordsColumn:
    """A TF-IDF encoding: each word's count times its idf, with each row scaled to unit length."""

    kind: ClassVar[str] = "words"
    name: str
    words: tuple[str, ...]
    #: Each word's idf, 1 + ln((1 + n) / (1 + document frequency)). The saved format fixes this
    #: name.
    rarities: tuple[float, ...]
    #: How text splits into words. A stored model that names none was fitted with "letters".
    tokenizer: str = "letters"
    #: Whether a last feature is 1 for a text with no known word.
    has_indicator: bool = False

    def __post_init__(self) -> None:
        is_matched = 0 < len(set(self.words)) == len(self.words) == len(self.rarities)
        require(
            is_matched and 0 < min(self.rarities) <= max(self.rarities) < 1e3,
            "needs an idf for each word",
        )
        require(self.tokenizer in _TOKENIZERS, "has an unknown tokenizer")

    @classmethod
    def learned(
        cls, table: Table, name: str, weights: Floats | None, *, least_texts: int = 1
    ) -> "WordsColumn":
        """Learn the vocabulary and its idf from the column `name` of a training table.

        A word is kept only if it occurs in `least_texts` different texts.
        """
        codes, texts = table.categories(name)
        # The smoothing below adds one row, so small weights are scaled up to a mean of one.
        counts = np.bincount(codes, None if weights is None else weights / min(weights.mean(), 1))
        rows, n_texts = Counter[str](), Counter[str]()
        for text, count in zip(texts, counts.tolist(), strict=True):
            rows.update(own := dict.fromkeys(_unicode_words(text), count))
            n_texts.update(own.keys())
        if not (words := [word for word in rows if n_texts[word] >= least_texts]):
            raise ValueError(
                f"{table.origin.name}: {quote(name)} holds no words; leave out --words"
            )
        words = sorted(sorted(words, key=lambda word: (-rows[word], word))[:_MAX_WORDS])
        ratios = (1 + counts.sum()) / (1 + np.array([rows[word] for word in words]))
        return cls(name, tuple(words), tuple((1 + np.log(ratios)).tolist()), "unicode")

    @property
    def feature_names(self) -> list[str]:
        names = [f"{self.name}:{word}" for word in self.words]
        return names + [f"{self.name} (unknown)"] * self.has_indicator

    @lazy
    def _places(self) -> dict[str, int]:
        return {word: at for at, word in enumerate(self.words)}

    @lazy
    def _rarities(self) -> Floats:
        return np.array(self.rarities)

    def encode(self, table: Table, findings: Findings) -> Data:
        """Return the CSR matrix of TF-IDF weights. Unknown words are ignored."""
        codes, texts = table.categories(self.name)
        places, split = self._places, _TOKENIZERS[self.tokenizer]
        found = [[places[word] for word in split(text) if word in places] for text in texts]
        columns = np.array([place for own in found for place in own], dtype=np.int32)
        parts = self._rarities[columns], columns, np.cumsum([0, *map(len, found)])
        weights = sp.csr_array(parts, shape=(len(texts), len(self.words)))
        weights.sum_duplicates()
        weights.data /= np.sqrt(row_squares(weights)).repeat(counts := np.diff(weights.indptr))
        findings.add("No known word in {}", int((counts[codes] == 0).sum()), column=self.name)
        if self.has_indicator:
            weights = sp.hstack([weights, sp.csr_array(1.0 * (counts == 0)[:, None])], format="csr")
        return weights[codes]
