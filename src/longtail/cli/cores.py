"""The flags that `train` and `serve` share, for `longtail.cpus.confine`."""

from typing import Annotated

from typer import Option

Cpus = Annotated[str | None, Option(metavar="LIST", help="Run only on these CPUs, such as 0-3,8.")]
CacheWays = Annotated[
    int | None,
    Option(metavar="N", help="Reserve N ways of the last-level cache, through Linux resctrl."),
]
