"""What a user can say to settle an ambiguous table. Each field is a flag of the same name."""

from dataclasses import dataclass

#: Only text can be mistaken for another format.
FORMATS = ("csv", "libsvm")
TASKS = ("classification", "regression")


@dataclass(frozen=True)
class TableOptions:
    """How to read a table. None leaves the choice to the file's contents."""

    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    #: Counted from 1; 0 means that there is no header, and columns are named "1", "2", ...
    header_line: int | None = None
    footer_rows: int | None = None
    pad_short_rows: bool = False
    sheet: str | None = None
    #: Further spellings of a missing value.
    missing: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"--decimal must be '.' or ',', not {self.decimal!r}")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise ValueError(f"--delimiter must be one character, not {self.delimiter!r}")
        if min(self.header_line or 0, self.footer_rows or 0) < 0:
            raise ValueError("--header-line and --footer-rows cannot be negative")
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"--encoding {self.encoding!r} is not a known encoding") from None


@dataclass(frozen=True)
class EncodingOptions:
    """How to turn a table into a matrix. Columns not named here are judged by their contents."""

    #: None for novelty detection.
    target: str | None = None
    task: str | None = None
    numeric: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    dates: tuple[str, ...] = ()
    words: tuple[str, ...] = ()
    #: Columns that steer the fit, and are no features.
    weight: str | None = None
    group: str | None = None
    #: The one column that a string kernel is to read.
    text: str | None = None
    scale: bool = True

    @property
    def spelled(self) -> list[str]:
        """The columns in which 1.5 and 1.50 are two things."""
        labels = self.target if self.task == "classification" else None
        named = (*self.categorical, *self.dates, *self.words, self.text, self.group, labels)
        return [name for name in named if name is not None]
