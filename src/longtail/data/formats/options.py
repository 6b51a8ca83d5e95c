"""What a user may say about files, where it cannot be told from the files themselves."""

import codecs
from typing import Literal

from pydantic import StrictBool, field_validator

from longtail.data.chunk import DecimalMark
from longtail.settings import Completed, Fitted, Settings

Format = Literal["auto", "criteo"]

CRITEO_NUMBERS = tuple(f"I{i}" for i in range(1, 14))
CRITEO_IDS = tuple(f"C{i}" for i in range(1, 27))


class Reading(Settings):
    """How to read text files. Whatever is None is worked out for each file.

    Attributes:
        default_decimal: the mark that training found, for text that does not show its own.
        header: the names of the columns, for files that have no header line; or else whether
            files have one.
        default_header, default_separator: what training found, where a first line cannot tell it.
        backslashes: whether a bare `\\N` is an empty cell, and `\\"` may be a quote between quotes.
        labels: the columns that a file with no header may lack.
    """

    format: Format = "auto"
    separator: str | None = None
    encoding: str | None = None
    decimal: DecimalMark | None = None
    default_decimal: Completed[DecimalMark | None] = None
    header: Fitted[tuple[str, ...] | StrictBool | None] = None
    default_header: Completed[tuple[str, ...] | None] = None
    default_separator: Completed[str | None] = None
    backslashes: Fitted[bool] = True
    labels: tuple[str, ...] = ()

    @property
    def mark(self) -> DecimalMark | None:
        """The decimal mark of text that is not in a delimited file."""
        return self.decimal or self.default_decimal

    @field_validator("separator")
    @classmethod
    def _can_separate(cls, separator: str | None) -> str | None:
        separator = "\t" if separator in ("\\t", "tab") else separator
        if separator is not None and (not separator or {*separator} & {*'"\r\n\0'}):
            raise ValueError(
                f"{separator!r} cannot separate fields; give characters other than quotes and "
                "line ends"
            )
        return separator

    @field_validator("encoding")
    @classmethod
    def _known(cls, encoding: str | None) -> str | None:
        try:
            "".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError(f"{encoding!r} is not an encoding; try 'cp1252' or 'utf-16'") from None
        return encoding and codecs.lookup(encoding).name
