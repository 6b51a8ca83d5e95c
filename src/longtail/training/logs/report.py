"""Works out the figures and charts of a run's `report.html`, which `templates/` lays out."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jinja2
import tomli_w
from rich import filesize

from longtail.config.run import ResolvedConfig
from longtail.run.results import Evaluation, shown, title
from longtail.run.state import TrainerState
from longtail.table.info import Stats
from longtail.training.logs.baselines import beside_baseline
from longtail.training.logs.findings import Recommended
from longtail.training.logs.metrics_log import Curves, Point
from longtail.wording import printable

_CURVES = ("auc", "group_auc", "logloss", "rmse", "recall@10", "ndcg@10", "hit_rate@10", "coverage")
_GROWTH_STYLES = {"evicted": "third", "admitted": "second", "rows": "first"}


def render(
    config: ResolvedConfig,
    state: TrainerState,
    curves: Curves,
    tables: Mapping[str, Stats],
    status: str,
    samples: Sequence[Recommended] = (),
) -> str:
    """Return the page as HTML. `status` says in a word how the run stands."""
    measured, settings = state.best.valid if state.best else None, config.written()
    rows = measured.rows if measured else 0
    return TEMPLATES.get_template("report.html").render(
        name=printable(f"{config.model.name} for {', '.join(_predicted(config))}"),
        standing=_standing(config, state, status),
        which_rows=_which_rows(config, state),
        suspects=state.suspects,
        results={
            label: beside_baseline(metrics, rows, retrieval=config.is_retrieval)
            for label, metrics in (measured.metrics if measured else {}).items()
        },
        regression=config.data.regression,
        findings=state.findings,
        events=config.data.is_events,
        samples=samples,
        online=config.is_online,
        learning=list(_learning(config, state, curves)),
        calibration=list(_calibration(measured)) if measured else [],
        tables=[
            (printable(name), stats, _growth(curves, name, stats, state.step))
            for name, stats in sorted(tables.items(), key=lambda item: -item[1].bytes)
        ],
        phases=state.phases,
        speed=round(state.samples / (state.seconds or 1)),
        features=settings.pop("features"),
        settings=settings,
    )


class _Axis(NamedTuple):
    """Maps values from the first tick to the last onto the pixels from `start` to `end`."""

    ticks: list[float]
    start: float
    end: float

    def place(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.end - self.start), 1)

    def labels(self) -> Iterator[tuple[float, str]]:
        step, largest = self.ticks[1] - self.ticks[0], max(map(abs, self.ticks))
        units = [(1e9, "B"), (1e6, "M"), (1e3, "k")]
        unit, suffix = next(
            (u for u in units if largest >= 2 * u[0] and step >= u[0] / 10), (1, "")
        )
        digits = max(-math.floor(math.log10(step / unit) + 1e-9), 0)
        for tick in self.ticks:
            yield self.place(tick), f"{tick / unit:.{digits}f}{suffix}" if tick else "0"


class LineChart(NamedTuple):
    """One line, with axes and a caption.

    Attributes:
        marked: a point to ring.
        diagonal: give both axes one range, and draw y = x.
    """

    title: str
    points: Sequence[Point]
    x_label: str = "step"
    marked: Point | None = None
    diagonal: bool = False

    def axes(self, left: int, right: int, bottom: int, top: int) -> tuple[_Axis, _Axis]:
        xs, ys = [x for x, _ in self.points], [y for _, y in self.points]
        xs, ys = (xs + ys, xs + ys) if self.diagonal else ([0, *xs, 4], ys)
        return _Axis(_ticks(xs), left, right), _Axis(_ticks(ys), bottom, top)


class _Sparkline(NamedTuple):
    """Small lines from zero, on one scale. Each is keyed by its class in the style sheet."""

    lines: Mapping[str, Sequence[Point]]

    def axes(self, left: int, right: int, bottom: int, top: int) -> tuple[_Axis, _Axis]:
        xs, ys = zip(*(point for line in self.lines.values() for point in line), strict=True)
        return _Axis([0, max(xs) or 1], left, right), _Axis([0, max(ys) or 1], bottom, top)


def _ticks(values: Sequence[float]) -> list[float]:
    """Choose a few round numbers that span the values."""
    low, high = min(values), max(values)
    if high - low <= 1e-6 * abs(high):
        low, high = low - (abs(low) / 100 or 1), high + (abs(high) / 100 or 1)
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(n * power for n in (1, 2, 5, 10) if (high - low) / (n * power) <= 5)
    return [n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _standing(config: ResolvedConfig, state: TrainerState, status: str) -> str:
    where = "online" if config.is_online else f"in epoch {state.position.epoch}"
    return f"{status} at step {state.step:,}, {where}, after {state.samples:,} samples."


def _which_rows(config: ResolvedConfig, state: TrainerState) -> str:
    if state.best is None or not state.best.valid.metrics:
        return "No rows have been measured yet."
    rows = state.best.valid.rows
    if config.is_online:
        which = f"{rows:,} of the last rows" if config.data.is_events else f"the last {rows:,} rows"
        return f"Measured on {which}, each before it was learned."
    span = f" ({state.findings['span']})" if "span" in state.findings else ""
    since = " After that, it learned from the held-out rows too." * bool(state.held_out_learned)
    return (
        f"Measured on {rows:,} {printable(state.validated_on)}{span}, with the best model, from "
        f"step {state.best.step:,}.{since}"
    )


def _learning(config: ResolvedConfig, state: TrainerState, curves: Curves) -> Iterator[LineChart]:
    kind, best = ("online", None) if config.is_online else ("valid", state.best)
    for label in _predicted(config):
        for name in _CURVES:
            if points := curves.of(kind, "metrics", label, name):
                value = best.valid.metrics[label].figures().get(name) if best else None
                marked = (best.step, value) if best and value is not None else None
                points = sorted({*points, marked}) if marked else points
                yield LineChart(_caption(config, label, name), points, marked=marked)
    if losses := curves.of("train", "loss"):
        yield LineChart("training loss", losses)
    if len({factor for _, factor in curves.of("train", "lr_factor")}) > 1:
        yield LineChart("factor on the learning rates", curves.of("train", "lr_factor"))


def _calibration(measured: Evaluation) -> Iterator[LineChart]:
    for label, metrics in measured.metrics.items():
        if points := [(each.predicted, each.actual) for each in metrics.curve or ()]:
            caption = f"{printable(label)}: mean outcome"
            yield LineChart(caption, points, "mean prediction", diagonal=True)


def _growth(curves: Curves, table: str, stats: Stats, step: int) -> _Sparkline:
    lines: dict[str, list[Point]] = {
        style: curves.of("train", "tables", table, count) or [(step, stats[count])]
        for count, style in _GROWTH_STYLES.items()
        if stats[count] or count == "rows"
    }
    return _Sparkline(lines)


def _toml(settings: Mapping[str, object]) -> str:
    """Write settings as TOML, with each list on one line."""
    text = tomli_w.dumps(settings).replace("[\n    ", "[").replace(",\n    ", ", ")
    return "\n".join(map(printable, text.replace(",\n]", "]").split("\n")))


def _predicted(config: ResolvedConfig) -> Sequence[str]:
    return config.data.labels or [str(config.data.item)]


def _caption(config: ResolvedConfig, label: str, figure: str) -> str:
    several = len(config.data.labels) > 1
    return f"{printable(label)}: {title(figure)}" if several else title(figure)


TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
    auto_reload=False,
)
TEMPLATES.filters |= {"filesize": filesize.decimal, "shown": shown, "toml": _toml}
TEMPLATES.filters["text"] = lambda value: printable(str(value))
TEMPLATES.globals["zip"] = zip
