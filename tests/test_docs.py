"""The manual's examples run, its commands and names exist, and its links lead somewhere."""

import functools
import re
import shlex
import tomllib
from pathlib import Path

import pytest
import typer

import longtail as lt
from longtail.cli import app
from longtail.config.layers import build_config, flags_layer, parse_assignment

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]
LEAST = {"data": {"train": "log.csv", "labels": "click"}}
NOT_SETTINGS = ("out", "config", "assignments", "cpus", "cache_ways")
EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_the_example_runs(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code, {})


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.S | re.M)
    return [text for language, text in found if language in languages]


def commands(page):
    """The words after each `longtail`, up to any redirection."""
    lines = "".join(blocks(page, "sh", "")).replace("\\\n", " ")
    found = re.findall(r"(?:^(?:\$ )?|-m )longtail ([^>\n]+)", lines, re.M)
    return [shlex.split(command, comments=True) for command in found]


def test_the_commands_parse_and_their_settings_are_valid():
    known, given = typer.main.get_command(app).commands, [c for p in PAGES for c in commands(p)]
    assert {name for name, *_ in given} == set(known)
    for name, *words in given:
        flags = known[name].make_context(name, words).params
        if name == "train":
            keys = {k: v for k, v in flags.items() if v and k not in NOT_SETTINGS}
            assigned = map(parse_assignment, flags["assignments"] or ())
            build_config(LEAST, flags_layer(keys), *assigned)


def test_no_hint_asks_an_index_for_longtail():
    hint = re.compile(r"longtail\[\w+\]|pip install ['\"]?longtail(?![-\w]| @)")
    texts = [*PAGES, *ROOT.glob("src/**/*.py"), *ROOT.glob("examples/*.py")]
    assert [path.name for path in texts if hint.search(path.read_text())] == []


def test_the_configs_are_valid():
    configs = [tomllib.loads(text) for page in PAGES for text in blocks(page, "toml")]
    assert configs
    for config in configs:
        build_config(LEAST, config)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_names_exist(page):
    for name in re.findall(r"\blt\.(\w+(?:\.\w+)*)", page.read_text()):
        functools.reduce(getattr, name.split("."), lt)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_exist(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_leads_to_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)}" not in readme] == []
