"""Writes the manual's two reference pages from the code. `make docs` runs it."""

import dataclasses
import functools
import inspect
import json
import re
from pathlib import Path
from types import ModuleType, UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

import pydantic
import typer
from pydantic import BaseModel

import longtail as lt
from longtail import errors, models
from longtail.checkpoint import LoadReport
from longtail.cli import app
from longtail.config.run import RunConfig
from longtail.graph import Compiled
from longtail.nn.tabulated.module import Tabulated
from longtail.settings import OnResume
from longtail.table.info import KeyInfo, Stats, TierStats
from longtail.training.api import Run
from longtail.training.batches import Example

DOCS = Path(__file__).parent.parent / "docs"
RETURNED = [Run, Example, LoadReport, Stats, TierStats, KeyInfo, Compiled, Tabulated]

FOR_THE_TRAINER = {  # Methods that only other parts of Longtail call.
    "Inputs": {"to"},
    "Jagged": {"from_batch"},
    "LoadReport": {"differences"},
    "Schema": {"number_cells"},
}

API = """\
# API reference

What is here, with the attributes that [the topic pages](../README.md#manual) describe, is public
and will keep working. Any other module or name may change. The docstrings give shapes and edge
cases. `make docs` writes this page from the code.
"""
CONFIG = """\
# Config reference

Every key of a run's config, for `--config FILE`, `--set KEY=VALUE` and `lt.train(settings=...)`.
A key with no default is off, inferred or fitted to the data, and one marked * must be given.
One marked † may change when a run resumes, as may all of `publish`, `storage` and `ray`.
Their meanings are on the pages for [training](training.md), [data](data.md), [models](models.md),
[table settings](table-settings.md), [storage](storage.md), [Ray](ray.md) and
[online training](online.md).
`make docs` writes this page from the code.
"""


def public(module: ModuleType, prefix: str) -> dict[str, object]:
    """By their full names, all that a module and its public submodules offer."""
    found = {}
    for name in module.__all__:
        thing = getattr(module, name)
        is_module = isinstance(thing, ModuleType)
        found |= public(thing, f"{prefix}.{name}") if is_module else {f"{prefix}.{name}": thing}
    return found


def public_names() -> dict[str, object]:
    return public(lt, "lt") | public(errors, "longtail.errors") | public(models, "longtail.models")


def members(kind: type) -> dict[str, object]:
    """Those that are Longtail's own, and not torch's."""
    ours = [base for base in kind.__mro__[::-1] if base.__module__.startswith("longtail")]
    theirs = {name for base in kind.__mro__ if base not in ours for name in vars(base)}
    theirs |= FOR_THE_TRAINER.get(kind.__name__, set())
    return {
        name: member
        for base in ours
        for name, member in vars(base).items()
        if name == "forward" or not (name.startswith("_") or name in theirs)
        if inspect.isfunction(member)
        or isinstance(member, property | functools.cached_property | classmethod | staticmethod)
    }


def arguments(thing: object) -> str:
    thing = getattr(thing, "__func__", thing)
    if not callable(thing) or (inspect.isclass(thing) and issubclass(thing, BaseException)):
        return ""
    kept = [
        one.replace(annotation=one.empty)
        for name, one in inspect.signature(thing).parameters.items()
        if name not in ("self", "cls") and not name.startswith("_")
    ]
    return re.sub("<function .*? at 0x[0-9a-f]+>", "...", str(inspect.Signature(kept))).replace(
        "'", '"'
    )


def summary(thing: object) -> str:
    text = " ".join((inspect.getdoc(thing) or "").split("\n\n")[0].split())
    return text.replace("|", r"\|")


def described(name: str, thing: object, call: bool = True) -> str:
    line = f"- `{name}{arguments(thing) if call else ''}`  \n  {summary(thing)}"
    if inspect.isclass(thing):
        fields = getattr(thing, "_fields", ())
        if dataclasses.is_dataclass(thing):
            fields = [field.name for field in dataclasses.fields(thing)]
        listed = [] if call else [one for one in fields if not one.startswith("_")]
        listed += [name + arguments(member) for name, member in members(thing).items()]
        line += f"  \n  Has {', '.join(f'`{one}`' for one in listed)}." if listed else ""
    return line


def commands() -> list[str]:
    lines = ["- `longtail --version`, `longtail COMMAND --help`"]
    for name, command in typer.main.get_command(app).commands.items():
        given = [one.metavar for one in command.params if one.param_type_name == "argument"]
        flags = [one.opts[0] for one in command.params if one.param_type_name == "option"]
        listed = ", ".join(f"`{flag}`" for flag in flags)
        lines.append(
            f"- `{' '.join(['longtail', name, *given])}`  \n  {command.help}  \n  {listed}"
        )
    return lines


def api_page() -> str:
    sections: dict[str, list[str]] = {"The command line": commands()}
    for name, thing in sorted(public_names().items(), key=lambda item: item[0].count(".")):
        line = described(name, thing, call=thing is not models.Schema)  # Only a run makes one.
        sections.setdefault(f"`{name.rpartition('.')[0]}`", []).append(line)
    sections["What calls return"] = [described(one.__name__, one, call=False) for one in RETURNED]
    return API + "".join(f"\n## {title}\n\n" + "\n".join(s) + "\n" for title, s in sections.items())


def choices(annotation: object) -> list[object]:
    """The members of a union, with no annotations."""
    if get_origin(annotation) is Annotated:
        return choices(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [one for member in get_args(annotation) for one in choices(member)]
    return [annotation]


def sections_in(key: str, annotation: object) -> list[tuple[str, type[BaseModel]]]:
    found = []
    for one in choices(annotation):
        if get_origin(one) is dict:
            found += sections_in(f"{key}.COL", get_args(one)[1])
        elif get_origin(one) is tuple:
            found += sections_in(f"{key}[]", get_args(one)[0])
        elif inspect.isclass(one) and (issubclass(one, BaseModel) or dataclasses.is_dataclass(one)):
            found.append((key, one))
    return found


def setting(name: str, field) -> str:
    if field.is_required():
        default = "*"
    else:
        value = field.get_default(call_default_factory=True)
        default = "" if value in (None, (), {}) else f" = {json.dumps(value)}"
    words = [
        w for one in choices(field.annotation) if get_origin(one) is Literal for w in get_args(one)
    ]
    among = f" ({' or '.join(f'`{word}`' for word in words)})" if len(words) > 1 else ""
    free = " †" if OnResume.FREE in field.metadata else ""
    return f"`{name}{default}`{among}{free}".replace("|", r"\|")


def fields_of(kind: type) -> dict:
    checked = (
        kind if issubclass(kind, BaseModel) else pydantic.dataclasses.dataclass(kind, frozen=True)
    )
    return checked.__pydantic_fields__


def config_rows(key: str, kind: type[BaseModel], seen: dict[type, str]) -> list[tuple[str, ...]]:
    """A section that stands at several keys is spelled out at the first."""
    if kind in seen:
        return [] if key == seen[kind] else [(key, "", f"As `{seen[kind]}`")]
    seen[kind], fields = key, fields_of(kind)
    inner = {n: sections_in(f"{key}.{n}".lstrip("."), f.annotation) for n, f in fields.items()}
    tags = [n for n in ("name", "kind") if n in fields and len(get_args(fields[n].annotation)) == 1]
    plain = [setting(n, field) for n, field in fields.items() if not inner[n] and n not in tags]
    rows = [(key, "".join(setting(n, fields[n]) for n in tags), ", ".join(plain))]
    nested = [section for sections in inner.values() for section in sections]
    return rows + [row for section in nested for row in config_rows(*section, seen)]


def config_page() -> str:
    rows = [row for row in config_rows("", RunConfig, {}) if row[1] or row[2]]
    order = [key for key, *_ in rows]
    rows = sorted(dict.fromkeys(rows), key=lambda row: order.index(row[0]))
    lines = [f"| {f'`{key}`' if key else 'The top'} | {tag} | {keys} |" for key, tag, keys in rows]
    return "\n".join(
        [CONFIG, "| Section | With | Keys, with their defaults |", "|---|---|---|", *lines, ""]
    )


PAGES = {"api.md": api_page, "config-keys.md": config_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (DOCS / name).write_text(page())
