"""`longtail train`."""

import atexit
import ctypes
import gc
import platform
import shlex
import sys
from contextlib import suppress
from typing import Annotated

from typer import Argument, Exit, Option

from longtail.cli.flags import CacheWays, Cpus
from longtail.cli.output import is_follower
from longtail.cpus import confine
from longtail.errors import LongtailError
from longtail.urls import redacted

Texts = list[str] | None

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # Of glibc's `mallopt`.


def train(
    out: Annotated[str, Option(metavar="RUN", help="A folder or URL for this run.")],
    data: Annotated[
        Texts,
        Argument(
            metavar="DATA...", help="Files, folders, globs, URLs, or kafka://HOST:PORT/TOPIC."
        ),
    ] = None,
    label: Annotated[Texts, Option(metavar="COL", help="A column to predict. Repeatable.")] = None,
    model: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="deepfm (default), lr, wdl, dlrm, dcn, dcnv2, masknet, din, dien, bst, dssm, "
            "simple_multitask, esmm, mmoe, ple, dbmtl, or my_package:MyModel. With no --label, "
            "sasrec.",
        ),
    ] = None,
    valid: Annotated[
        Texts, Option(metavar="DATA", help="Validate on this, not on held-out rows. Repeatable.")
    ] = None,
    ignore: Annotated[
        Texts, Option(metavar="COL", help="A column to leave out. Repeatable.")
    ] = None,
    only: Annotated[
        Texts, Option(metavar="COL", help="Use only these columns as features. Repeatable.")
    ] = None,
    time: Annotated[
        str | None,
        Option(metavar="COL", help="Orders the rows, so the latest are held out (inferred)."),
    ] = None,
    join: Annotated[
        Texts, Option(metavar="[KEY=]FILE", help="Add a side table's columns by KEY. Repeatable.")
    ] = None,
    user: Annotated[
        str | None, Option(metavar="COL", help="With --item, gives each row its user's history.")
    ] = None,
    item: Annotated[str | None, Option(metavar="COL", help="The ids that a history lists.")] = None,
    regression: Annotated[
        Texts, Option(metavar="COL", help="A label that is a number to estimate. Repeatable.")
    ] = None,
    positive: Annotated[
        Texts, Option(metavar="[COL=]VALUE", help="The label's value that counts as 1. Repeatable.")
    ] = None,
    weight: Annotated[str | None, Option(metavar="COL", help="A column of sample weights.")] = None,
    format: Annotated[
        str | None,
        Option(metavar="NAME", help="auto (default), or criteo: label, I1-I13, C1-C26, no header."),
    ] = None,
    skip_bad_rows: Annotated[
        bool, Option("--skip-bad-rows", help="Count and leave out rows that cannot be read.")
    ] = False,
    epochs: Annotated[
        int | None, Option(metavar="N", help="At most N passes (30; fewer on large data).")
    ] = None,
    batch_size: Annotated[
        int | None, Option(metavar="N", help="Rows a step (1024; fewer on small data).")
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Seeds all randomness (0).")] = None,
    device: Annotated[
        str | None, Option(metavar="NAME", help="cpu (default), cuda or cuda:N.")
    ] = None,
    config: Annotated[
        str | None, Option(metavar="FILE", help="Settings in TOML, such as a run's config.toml.")
    ] = None,
    assignments: Annotated[
        Texts,
        Option("--set", metavar="KEY=VALUE", help="A setting, such as tables.dim=32. Repeatable."),
    ] = None,
    checkpoint_every: Annotated[
        str | None, Option(metavar="STEPS|30s", help="Save this often, in steps or time (60s).")
    ] = None,
    warm_start: Annotated[
        str | None, Option(metavar="RUN", help="Begin from this run's best model and features.")
    ] = None,
    memory: Annotated[
        str | None,
        Option(
            metavar="SIZE", help="Memory for all tables, such as 4GiB. Other rows spill under RUN."
        ),
    ] = None,
    follow: Annotated[
        bool, Option("--follow", help="Train online on the folder DATA, as it grows.")
    ] = False,
    publish: Annotated[
        str | None, Option(metavar="BUNDLE", help="Keep this bundle up to date, for `serve`.")
    ] = None,
    publish_every: Annotated[
        str | None, Option(metavar="SECONDS", help="Publish this often (30; online, 1).")
    ] = None,
    publish_anyway: Annotated[
        bool, Option("--publish-anyway", help="Publish even what is worse than the served model.")
    ] = False,
    from_last_good: Annotated[
        bool, Option("--from-last-good", help="If the model is held back, return to the good one.")
    ] = False,
    quantize: Annotated[
        str | None, Option(metavar="int8|float16", help="Publish smaller tables.")
    ] = None,
    ray: Annotated[
        str | None,
        Option(metavar="ADDRESS|local", help="Train asynchronously on this Ray cluster."),
    ] = None,
    workers: Annotated[
        int | None, Option(metavar="N", help="With --ray, the processes that train (2).")
    ] = None,
    servers: Annotated[
        int | None, Option(metavar="M", help="With --ray, the processes that hold the model (1).")
    ] = None,
    cpus: Cpus = None,
    cache_ways: CacheWays = None,
) -> None:
    """Train a model on a log, and keep it in RUN. Run it again to resume."""
    flags = {name: value for name, value in locals().items() if _is_set_flag(name, value)}
    confine(cpus, cache_ways)
    _keep_freed_memory()

    gc.disable()  # Searching torch for garbage as it loads takes half a second.
    from longtail.config.layers import flags_layer, parse_assignment, read_layer
    from longtail.run.folder import RunFolder
    from longtail.run.results import describe
    from longtail.settings import WITH_SECRETS
    from longtail.signals import Interrupted
    from longtail.training import trainer
    from longtail.training.logs.progress import describe_leaks
    from longtail.training.warm_start import configure
    from longtail.wording import printable

    gc.freeze()
    gc.enable()
    atexit.register(_skip_last_collection)

    file = read_layer(config) if config else {}
    settings = configure(out, file, flags_layer(flags), *map(parse_assignment, assignments or ()))
    folder = RunFolder(out)
    try:
        result = trainer.train(settings, out)
    except Interrupted as stop:
        again = shlex.join(["longtail", "train", "--config", folder.config_file, "--out", out])
        whole = settings.model_dump_json(context=WITH_SECRETS) == settings.model_dump_json()
        other_way = f", or:\n  {again}" if whole and redacted(out) == out else ""
        if not is_follower():
            print(f"{stop}. To resume, run the same command{other_way}", file=sys.stderr)
        raise Exit(stop.status) from None
    if is_follower():
        return
    if settings.is_online:
        print(f"The source is idle. The latest model (step {result.step:,}) is in {redacted(out)}")
        measured = f"On the last {result.valid.rows:,} rows, before training on each:"
    else:
        print(f"The best model (step {result.step:,}) is in {redacted(out)}")
        measured = f"On {result.valid.rows:,} {printable(result.validated_on)}:"
    print(measured, *describe(result.valid), sep="\n  ")
    if result.held_out_learned:
        print(f"After that, it learned from the {result.held_out_learned:,} held-out rows too.")
    if result.held_back:
        print(f"Versions that were held back: {result.held_back:,}")
    if result.objection:
        print(f"The last one is not published: {printable(result.objection)}")
    if bundle := settings.publish.bundle:
        _tell_what_is_live(bundle)
    for line in describe_leaks(result.suspects):
        print(line)
    print(f"Report: {redacted(folder.report_file)}")


def _tell_what_is_live(bundle: str) -> None:
    from longtail.bundle.directory import Bundle

    with suppress(LongtailError, OSError):  # The run is whole, even if the store is down by now.
        if live := Bundle(bundle).newest():
            by = f", as a {live.origin.by} left it" if live.origin.same_as else ""
            print(f"Live: version {live.version} of {redacted(bundle)}{by}")


def _skip_last_collection() -> None:
    """Spares the interpreter its search for garbage as it ends."""
    if "triton" in sys.modules:  # It would report its frozen objects as leaks, in 30 lines.
        gc.unfreeze()
    else:
        gc.freeze()


def _is_set_flag(name: str, value: object) -> bool:
    others = ("out", "config", "assignments", "cpus", "cache_ways")
    return name not in others and value is not False and value != []


def _keep_freed_memory() -> None:
    """Stops glibc from giving a step's tensors back, only to fault them in again at the next."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)
