"""Keeps a command's output off the files of runs, bundles and checkpoints."""

import os
import re
from collections.abc import Iterator
from typing import Any

from longtail.errors import InvalidValueError
from longtail.files import PathLike, locate

_VERSION = r"v[0-9]{8,}|\.lock"
# For each kind of folder: the files that tell it, and the names in it that are Longtail's.
_FOLDERS = {
    "run": (
        ("config.toml", "start.json"),
        r"config\.toml|(start|result|summaries)\.json|report\.html|metrics\.jsonl|checkpoints"
        r"|context|tensorboard|\.held-out|\.lock",
    ),
    "bundle": (("bundle.json",), rf"bundle\.json|{_VERSION}"),
    "checkpoint directory": (("longtail.json",), rf"longtail\.json|{_VERSION}"),
}


def check_output(path: PathLike) -> None:
    """Raise if writing at `path` would replace or add to the files that Longtail keeps there."""
    system, inner = locate(path)
    for folder, name in _steps(system, inner):
        for kind in _FOLDERS:
            if is_kept_name(kind, name) and _is(kind, system, folder):
                raise InvalidValueError(
                    f"{os.fspath(path)} belongs to the {kind} {folder}; choose another place"
                )


def is_kept_name(kind: str, name: str) -> bool:
    """Whether a folder of this kind keeps a file or folder of its own under `name`."""
    return bool(re.fullmatch(_FOLDERS[kind][1], name, re.IGNORECASE))


def is_run(folder: str) -> bool:
    """Whether a local folder is a run's."""
    return _is("run", None, folder)


def same_file(one: PathLike, other: PathLike) -> bool:
    """Whether two paths or URLs, however they are spelt, name one file."""
    (system, inner), (other_system, other_inner) = locate(one), locate(other)
    if system or other_system:
        return system == other_system and os.path.normpath(inner) == os.path.normpath(other_inner)
    return (
        os.path.isfile(inner)
        and os.path.exists(other_inner)
        and os.path.samefile(inner, other_inner)
    )


def _is(kind: str, system: Any, folder: str) -> bool:
    return all((system or os.path).exists(f"{folder}/{name}") for name in _FOLDERS[kind][0])


def _steps(system: Any, path: str) -> Iterator[tuple[str, str]]:
    """Yields each folder on the way to `path`, with the next name on the path."""
    parts = (path if system else os.path.realpath(path)).split("/")
    return (("/".join(parts[:end]), parts[end]) for end in range(1, len(parts)))
