"""`longtail predict`."""

import sys
from typing import Annotated

from typer import Argument, Option

from longtail.cli.flags import MemorySize, SkipBadRows, SpillFolder, check_apart, open_scorer


def predict(
    model: Annotated[
        str, Argument(metavar="RUN|BUNDLE", help="The folder or URL that `train` or `export` made.")
    ],
    data: Annotated[list[str], Argument(metavar="DATA...", help="Data; labels are not needed.")],
    out: Annotated[
        str | None, Option(metavar="FILE", help="A .csv, .tsv or .parquet file or URL, not stdout.")
    ] = None,
    keep: Annotated[
        list[str] | None, Option(metavar="COL", help="Copy this input column. Repeatable.")
    ] = None,
    output: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Write only this label, or a bundle's vector. Repeatable."),
    ] = None,
    skip_bad_rows: SkipBadRows = False,
    memory: MemorySize = None,
    spill: SpillFolder = None,
) -> None:
    """Write each row's scores as CSV, in input order."""
    from longtail.data.formats.write import write_file, write_text

    if out:
        check_apart(out, data)
    with open_scorer(model, memory, spill, threads=1) as scorer:
        kept, outputs = keep or (), output or ()
        batches = scorer.predict(data, keep=kept, outputs=outputs, skip_bad_rows=skip_bad_rows)
        if out:
            write_file(batches, out)
        else:
            write_text(batches, sys.stdout)
