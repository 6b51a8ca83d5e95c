"""Goes back to an earlier version of a bundle, and keeps trainers out until that is released.

Each adds a version with no rows of its own, so servers follow it as they do any other.
"""

from contextlib import suppress

from longtail.bundle.directory import Bundle, BundleManifest, Origin, existing
from longtail.bundle.writer import Writer
from longtail.checkpoint.manifest import BadVersionError
from longtail.errors import InvalidValueError
from longtail.files import PathLike


def roll_back(path: PathLike, version: int | None = None) -> BundleManifest:
    """Serve `version` again, or by default the last whole one before the model that is served."""
    bundle, version = existing(path, version)
    writer = Writer(bundle.folder.root)
    with writer.only_writer():
        target = _previous(bundle) if version is None else _whole(bundle, bundle.checked(version))
        return writer.repeat(target, _origin("rollback", target))


def release(path: PathLike, version: int | None = None) -> BundleManifest | None:
    """Let trainers publish again. None if no rollback holds."""
    bundle, version = existing(path, version)
    if version is not None:
        raise InvalidValueError("--release takes no version; roll back first, and then release")
    writer = Writer(bundle.folder.root)
    with writer.only_writer():
        held = bundle.rollback()
        return held and writer.repeat(held, _origin("release", held))


def _origin(by: str, target: BundleManifest) -> Origin:
    same_as = target.origin.same_as or target.version
    return target.origin.model_copy(update={"by": by, "same_as": same_as})


def _previous(bundle: Bundle) -> BundleManifest:
    """Finds the model before the served one. A run's interim versions are the last resort."""
    newest = bundle.newest()
    served = (newest.origin.same_as or newest.version) if newest else 0
    place = (newest.origin.run, newest.origin.step) if newest else None
    earlier = [(n, one.origin) for n, one in bundle.manifests().items() if n < served]
    for number, origin in sorted(earlier, key=lambda pair: (pair[1].interim, -pair[0])):
        # A trainer that is restarted publishes the same step again.
        if not origin.same_as and not (origin.by == "train" and (origin.run, origin.step) == place):
            with suppress(BadVersionError):
                return _whole(bundle, number)
    raise InvalidValueError(f"{bundle} has no earlier version to go back to")


def _whole(bundle: Bundle, number: int) -> BundleManifest:
    """Returns a version's manifest, or raises unless all that it needs passes its checksum."""
    chain = bundle.chain(number)
    for manifest in chain:
        for file in [*manifest.parts, *(manifest.networks if manifest is chain[0] else ())]:
            bundle.read(manifest.version, file)
    return chain[0]
