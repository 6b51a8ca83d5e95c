"""`longtail versions` and `longtail rollback`."""

import shlex
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from longtail.cli.flags import AsJson
from longtail.cli.output import aligned
from longtail.urls import redacted

if TYPE_CHECKING:
    from longtail.bundle.directory import BundleManifest

_Bundle = Annotated[str, Argument(metavar="BUNDLE", help="What `export` or `--publish` made.")]
_HEADINGS = ("version", "created (UTC)", "kind", "size", "by", "step")


def versions(
    bundle: _Bundle,
    as_json: AsJson = False,
) -> None:
    """List the versions that a bundle holds, and tell which is live."""
    import json

    from longtail.bundle.directory import existing

    folder, only = existing(bundle)
    manifests = folder.manifests()
    live, held = max(manifests, default=None), folder.rollback()
    listed = [folder.manifest(folder.checked(only))] if only else list(manifests.values())
    if as_json:
        facts = [
            {"version": one.version, "created": one.created, "full": one.parent is None}
            | {"bytes": one.size, **one.origin.model_dump()}
            for one in listed
        ]
        print(json.dumps({"live": live, "rolled_back": bool(held), "versions": facts}))
        return
    figures = {
        "AUC": any(one.origin.auc for one in listed),
        "NDCG@10": any(one.origin.ndcg for one in listed),
    }
    headings = (*_HEADINGS, " or ".join(name for name, some in figures.items() if some), "")
    print(aligned([headings, *(_row(one, live) for one in listed)], "><<><><<"))
    if held:
        print(f"Rolled back to version {held.origin.same_as}. {_how_to_release(bundle)}")


def rollback(
    bundle: _Bundle,
    version: Annotated[
        int | None, Argument(metavar="[VERSION]", help="By default, the one before the live one.")
    ] = None,
    release: Annotated[
        bool, Option("--release", help="End a rollback, so that trainers may publish again.")
    ] = False,
) -> None:
    """Serve an earlier version again, and keep trainers from replacing it."""
    from longtail.bundle import rollback as bundles

    if not release:
        added = bundles.roll_back(bundle, version)
        print(f"Version {added.origin.same_as} is live again, as version {added.version}.")
        print(_how_to_release(bundle))
    elif bundles.release(bundle, version):
        print("Trainers may publish again")
    else:
        print("No rollback holds")


def _how_to_release(bundle: str) -> str:
    from longtail.bundle.directory import split_version

    command = shlex.join(["longtail", "rollback", redacted(str(split_version(bundle)[0]))])
    return f"No trainer publishes here until `{command} --release`"


def _row(one: "BundleManifest", live: int | None) -> list[str]:
    from rich.filesize import decimal

    origin = one.origin
    by = f"{origin.by}, interim" if origin.interim else origin.by
    return [
        str(one.version),
        one.created[:19].replace("T", " "),
        "delta" if one.parent else "full",
        decimal(one.size),
        f"{origin.by}, as {origin.same_as}" if origin.same_as else by,
        "" if origin.step is None else f"{origin.step:,}",
        ", ".join(f"{name} {value:.4f}" for name, value in (origin.auc | origin.ndcg).items()),
        "live" if one.version == live else "",
    ]
