"""Formats that are recognised only to be refused, each with a command that converts it."""

import re
import shlex
from collections.abc import Sequence

from longtail.errors import InvalidValueError

_VOWPAL_WABBIT = re.compile(
    rb"([-+]?[\d.]+ +([\d.]+ +){0,2}[^\s|]* ?|'[^\s|]+ *)?\|"  # A label, weights and a tag.
    rb"([^\s|]+ +[^\s|].*"  # A namespace and its features,
    rb"|( +[^\s|]+){2,} *(\|\S.*)?| [^\s|]+:[-\d.]+ *)"  # or features that have none.
)
_JUDGED_LINES = 20
_TO_LIBFFM = (
    r"""{sub(/\r$/, ""); split($1, w, " "); s = $1 ~ /^[-+.0-9]+ / ? w[1] : "";"""
    r""" for (i = 2; i <= NF; i++) {n = split(($i ~ /^ / ? "0" : "") $i, w, " ");"""
    r""" sub(/:.*/, "", w[1]); gsub(/[^A-Za-z0-9]/, "_", w[1]);"""
    r""" for (j = 2; j <= n; j++) s = s " " w[1] ":" w[j] (w[j] ~ /:/ ? "" : ":1")} print s}"""
)
_TO_PARQUET = (
    "import sys, numpy, pyarrow as pa, pyarrow.parquet as pq; arrays = numpy.load(sys.argv[1]); "
    "pq.write_table(pa.table({n: arrays[n].tolist() for n in arrays}), sys.argv[2])"
)


def refuse_vowpal_wabbit(path: str, head: bytes, *, compressed: bool) -> None:
    """Raise if the first line is Vowpal Wabbit's, and most of those after it."""
    lines = [line for line in head.splitlines()[:_JUDGED_LINES] if line.strip()]
    fits = [bool(_VOWPAL_WABBIT.fullmatch(line)) for line in lines]
    if fits and fits[0] and 2 * sum(fits) > len(fits):
        first, plain = ("unpack it, and ", "UNPACKED") if compressed else ("", shlex.quote(path))
        raise InvalidValueError(
            f"{path} is in Vowpal Wabbit's text format, which is not read; {first}convert it to "
            "libffm, which drops tags and importance weights, and pass --label label:\n"
            f"  awk -F'|' '{_TO_LIBFFM}' {plain} > converted.ffm"
        )


def refuse_npz(path: str, members: Sequence[str]) -> None:
    """Raise if a zip archive's members are NumPy's arrays."""
    if members and all(name.endswith(".npy") for name in members):
        raise InvalidValueError(
            f"{path} is a NumPy .npz archive, which is not read; if each array has an entry for "
            "each row, convert it to Parquet:\n"
            f"  python -c '{_TO_PARQUET}' {shlex.quote(path)} converted.parquet"
        )
