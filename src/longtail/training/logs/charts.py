"""Line charts as inline SVG. Their colours come from the page's style sheet."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from longtail.run.results import shown
from longtail.training.logs.markup import Markup, tag

Point = tuple[float, float]

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 360, 220, 50, 16, 10, 38
_MOST_DOTS = 60


class Series(NamedTuple):
    """A line. `style` is a class of the style sheet."""

    points: Sequence[Point]
    style: str = "first"


class _Axis(NamedTuple):
    ticks: list[float]
    start: float
    end: float

    def place(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return self.start + share * (self.end - self.start)

    def names(self) -> Iterator[tuple[float, str]]:
        step, largest = self.ticks[1] - self.ticks[0], max(map(abs, self.ticks))
        units = [(1e9, "B"), (1e6, "M"), (1e3, "k")]
        unit, suffix = next(
            (u for u in units if largest >= 2 * u[0] and step >= u[0] / 10), (1, "")
        )
        digits = max(-math.floor(math.log10(step / unit) + 1e-9), 0)
        for tick in self.ticks:
            yield self.place(tick), f"{tick / unit:.{digits}f}{suffix}" if tick else "0"


def line_chart(
    title: str,
    points: Sequence[Point],
    *,
    across: str = "step",
    marked: Point | None = None,
    diagonal: bool = False,
) -> Markup:
    """A captioned chart with axes.

    Args:
        marked: a point to ring.
        diagonal: give both axes one range, and draw y = x.
    """
    xs, ys = [x for x, _ in points], [y for _, y in points]
    x = _Axis(_ticks(xs + ys if diagonal else [0, *xs, 4]), _LEFT, _WIDTH - _RIGHT)
    y = _Axis(_ticks(xs + ys if diagonal else ys), _HEIGHT - _BOTTOM, _TOP)
    parts = list(_frame(x, y, across))
    if diagonal:
        parts.append(_line(Series([(tick, tick) for tick in x.ticks], "guide"), x, y))
    parts.append(_line(Series(points), x, y))
    if len(points) <= _MOST_DOTS:
        parts += [_dot(point, x, y, 2.5, "dot") for point in points]
    if marked:
        parts.append(_dot(marked, x, y, 5.5, "ring"))
    picture = tag("svg", parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title)
    return tag("figure", tag("figcaption", title), picture)


def sparkline(lines: Sequence[Series]) -> Markup:
    """Small lines from zero, on one scale, without axes."""
    points = [point for line in lines for point in line.points]
    x = _Axis([0, max(x for x, _ in points) or 1], 1, 179)
    y = _Axis([0, max(y for _, y in points) or 1], 27, 1)
    drawn = (_line(line, x, y) for line in lines)
    return tag("svg", drawn, viewBox="0 0 180 28", class_="spark", aria_hidden="true")


def _frame(x: _Axis, y: _Axis, across: str) -> Iterator[Markup]:
    for place, name in y.names():
        yield tag("line", x1=x.start, x2=x.end, y1=place, y2=place, class_="grid")
        yield tag("text", name, x=x.start - 6, y=place + 4, text_anchor="end")
    for place, name in x.names():
        yield tag("text", name, x=place, y=y.start + 16, text_anchor="middle")
    yield tag("text", across, x=(x.start + x.end) / 2, y=_HEIGHT - 4, text_anchor="middle")


def _line(series: Series, x: _Axis, y: _Axis) -> Markup:
    path = " ".join(f"{x.place(a):.1f},{y.place(b):.1f}" for a, b in series.points)
    return tag("polyline", points=path, class_=series.style)


def _dot(point: Point, x: _Axis, y: _Axis, radius: float, style: str) -> Markup:
    tip = tag("title", f"{shown(point[0])}: {shown(point[1])}")
    return tag("circle", tip, cx=x.place(point[0]), cy=y.place(point[1]), r=radius, class_=style)


def _ticks(values: Sequence[float]) -> list[float]:
    """A few round numbers that span the values."""
    low, high = min(values), max(values)
    if high - low <= 1e-6 * abs(high):
        low, high = low - (abs(low) / 100 or 1), high + (abs(high) / 100 or 1)
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(n * power for n in (1, 2, 5, 10) if (high - low) / (n * power) <= 5)
    return [n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)]
