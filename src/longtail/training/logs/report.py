"""The sections of the page."""

from collections.abc import Iterator, Mapping
from importlib import resources

import tomli_w
from rich import filesize

from longtail.config.run import ResolvedConfig
from longtail.run.results import Evaluation, shown, title
from longtail.run.state import TrainerState
from longtail.table.info import Stats
from longtail.training.logs.charts import Series, line_chart, sparkline
from longtail.training.logs.curves import Curves
from longtail.training.logs.markup import Content, Markup, table, tag
from longtail.training.logs.progress import describe_leaks
from longtail.wording import printable

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; '
    "style-src 'unsafe-inline'\">"
)
_COUNTS = ("groups", "candidates")
_CURVES = ("auc", "group_auc", "logloss", "rmse", "recall@10")
_GROWTH = {"rows": "first", "admitted": "second", "evicted": "third"}


def render(
    config: ResolvedConfig,
    state: TrainerState,
    curves: Curves,
    tables: Mapping[str, Stats],
    status: str,
) -> str:
    """The page. `status` says in a word how the run stands."""
    name = printable(f"{config.model.name} for {', '.join(config.data.labels)}")
    style = Markup(resources.files(__package__).joinpath("style.css").read_text())
    measured = state.best.valid if state.best else None
    body = [
        tag("h1", name),
        tag("p", _standing(config, state, status)),
        [tag("p", line) for line in describe_leaks(state.suspects)],
        _cards(config, state, measured, tables),
        _learning(config, state, curves),
        _calibration(measured) if measured else None,
        _tables(curves, tables, state.step),
        _time(state.phases),
        _config(config),
    ]
    head = tag("head", _HEAD, tag("title", f"{name} · Longtail"), tag("style", style))
    return "<!doctype html>\n" + tag("html", head, tag("body", body), lang="en") + "\n"


def _standing(config: ResolvedConfig, state: TrainerState, status: str) -> str:
    if config.is_online:
        rows = state.best.valid.rows if state.best else 0
        measures = f"The figures are of the last {rows:,} rows." if rows else ""
        return f"{status} at step {state.step:,}, online. {measures}"
    where = f"{status} at step {state.step:,}, in epoch {state.position.epoch}."
    if state.best is None:
        return f"{where} There has been no validation yet."
    best = f"the best model, from step {state.best.step:,}"
    which = f"{state.best.valid.rows:,} {printable(state.validated_on)}"
    since = " After that, it learned from the held-out rows too." * bool(state.held_out_learned)
    return f"{where} The figures are of {best}, on {which}.{since}"


def _cards(
    config: ResolvedConfig,
    state: TrainerState,
    measured: Evaluation | None,
    tables: Mapping[str, Stats],
) -> Content:
    figures = {
        _caption(config, label, name): shown(value)
        for label, metrics in (measured.metrics if measured else {}).items()
        for name, value in metrics.figures().items()
        if name not in _COUNTS
    }
    effort = {
        "samples": f"{state.samples:,}",
        "samples/s": f"{state.samples / (state.seconds or 1):,.0f}",
        "rows in tables": f"{sum(stats.rows for stats in tables.values()):,}",
        "table memory": filesize.decimal(sum(stats.bytes for stats in tables.values())),
    }
    cards = (
        tag("div", tag("dt", key), tag("dd", text)) for key, text in (figures | effort).items()
    )
    return tag("dl", cards, class_="cards")


def _learning(config: ResolvedConfig, state: TrainerState, curves: Curves) -> Iterator[Content]:
    kind, charts = "online" if config.is_online else "valid", []
    best = state.best if kind == "valid" else None
    for label in config.data.labels:
        for name in _CURVES:
            if points := curves.of(kind, "metrics", label, name):
                value = best.valid.metrics[label].figures().get(name) if best else None
                marked = (best.step, value) if best and value is not None else None
                points = sorted({*points, marked}) if marked else points
                charts.append(line_chart(_caption(config, label, name), points, marked=marked))
    if losses := curves.of("train", "loss"):
        charts.append(line_chart("training loss", losses))
    if len({factor for _, factor in curves.of("train", "lr_factor")}) > 1:
        charts.append(line_chart("factor on the learning rates", curves.of("train", "lr_factor")))
    yield tag("h2", "Learning curves")
    about = "On the validation rows; the ring marks the best model."
    yield tag("p", about if kind == "valid" else "Each row was scored before it was trained on.")
    yield tag("div", charts, class_="charts")


def _calibration(measured: Evaluation) -> Iterator[Content]:
    yield tag("h2", "Calibration")
    yield tag(
        "p",
        "Each dot is about a tenth of the rows. On the dashed line, they came out as predicted.",
    )
    charts = (
        line_chart(
            f"{printable(label)}: mean outcome",
            [(each.predicted, each.actual) for each in metrics.curve],
            across="mean prediction",
            diagonal=True,
        )
        for label, metrics in measured.metrics.items()
        if metrics.curve
    )
    yield tag("div", charts, class_="charts")


def _tables(curves: Curves, tables: Mapping[str, Stats], step: int) -> Iterator[Content]:
    yield tag("h2", "Tables")
    held, admitted, evicted = (tag("b", name, class_=style) for name, style in _GROWTH.items())
    yield tag(
        "p",
        "The counts are of the last step. The lines are of ",
        held,
        " held, rows ever ",
        admitted,
        " (dashed), and rows ever ",
        evicted,
        ".",
    )
    rows: list[list[Content]] = []
    for name, stats in sorted(tables.items(), key=lambda item: -item[1].bytes):
        lines = [
            Series(curves.of("train", "tables", name, count) or [(step, stats[count])], style)
            for count, style in reversed(_GROWTH.items())
            if stats[count] or count == "rows"
        ]
        counts = (f"{stats[count]:,}" for count in ("rows", "pending", "admitted", "evicted"))
        rows.append([printable(name), *counts, filesize.decimal(stats.bytes), sparkline(lines)])
    yield table(("table", "rows", "pending", "admitted", "evicted", "memory", "growth"), rows)


def _time(phases: Mapping[str, float]) -> Iterator[Content]:
    total, longest = sum(phases.values()) or 1, max(phases.values(), default=0) or 1
    rows = (
        (
            phase,
            f"{seconds:,.2f}",
            f"{seconds / total:.0%}",
            tag("div", class_="bar", style=f"width:{seconds / longest:.1%}"),
        )
        for phase, seconds in sorted(phases.items(), key=lambda item: -item[1])
    )
    yield tag("h2", "Where the time went")
    yield table(("phase", "seconds", "share", ""), rows, "time")


def _config(config: ResolvedConfig) -> Iterator[Content]:
    settings = config.written()
    features = {"features": settings.pop("features")}
    yield tag("h2", "Config")
    yield tag("p", "As in config.toml, which repeats the run.")
    yield tag("pre", _toml(settings))
    yield tag(
        "details", tag("summary", f"{len(config.features):,} features"), tag("pre", _toml(features))
    )


def _toml(settings: Mapping[str, object]) -> str:
    """With each list on one line."""
    text = tomli_w.dumps(settings).replace("[\n    ", "[").replace(",\n    ", ", ")
    return "\n".join(map(printable, text.replace(",\n]", "]").split("\n")))


def _caption(config: ResolvedConfig, label: str, figure: str) -> str:
    several = len(config.data.labels) > 1
    return f"{printable(label)}: {title(figure)}" if several else title(figure)
