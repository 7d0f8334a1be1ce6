"""The geometry of the report's charts. The template draws them as inline SVG, coloured by the page's CSS."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from toolsoak.text import percent
from toolsoak.verdict.summary import Rate

TOP, BOTTOM = 24, 4
_PIXELS_PER_TICK = 60
_SMALLEST_AXIS = 1e-9


class Point(NamedTuple):
    x: float
    y: float | None
    low: float | None = None
    high: float | None = None
    tip: str = ""
    label: str = ""  # written above it


class Series(NamedTuple):
    name: str
    colour: str  # a CSS class
    points: list[Point]
    dots: bool = True
    line: bool = True  # without one, the dots are hollow


class Band(NamedTuple):
    start: float
    end: float
    text: str
    alarm: bool = False


@dataclass
class Chart:
    """An x is a percentage of the width and a y is in pixels, so that text keeps its size on any screen."""

    title: str
    x_label: str
    height: int
    series: list[Series] = field(default_factory=list)
    x_ticks: list[tuple[float, str]] = field(default_factory=list)
    y_ticks: list[tuple[float, str]] = field(default_factory=list)
    rules: list[tuple[float, str]] = field(default_factory=list)  # horizontal
    bands: list[Band] = field(default_factory=list)  # vertical


def rate_point(x: float, rate: Rate, label: str) -> Point:
    tip = f"{label}: {rate.events:,} of {rate.trials:,}, {percent(rate.low)} to {percent(rate.high)}"
    return Point(x, rate.rate, rate.low, rate.high, tip)


def _step(span: float, count: int) -> float:
    rough = span / count
    power = 10.0 ** math.floor(math.log10(rough))
    return next(power * factor for factor in (1, 2, 2.5, 5, 10) if power * factor >= rough * 0.999)


def number(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e4, "k")):
        if value >= size:
            return f"{value / (1e3 if suffix == 'k' else size):.4g}{suffix}"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _draw(
    chart: Chart,
    series: list[Series],
    extent: tuple[float, float],
    label: Callable[[float], str],
    rules: Sequence[tuple[float, str]] = (),
) -> Callable[[float], float]:
    known = [one._replace(points=[point for point in one.points if point.y is not None]) for one in series]
    heights = [value or 0 for one in known for point in one.points for value in (point.y, point.high)]
    top = max([*heights, *(value for value, _ in rules)], default=0)
    step = _step(top if top > _SMALLEST_AXIS else 0.01 if label is percent else 1, 4)
    steps = max(1, math.ceil(top / step - 1e-9))

    def x(value: float) -> float:
        return round(100 * min(max((value - extent[0]) / (extent[1] - extent[0]), 0), 1), 2)

    def y(value: float) -> float:
        return round(chart.height - BOTTOM - value / (step * steps) * (chart.height - TOP - BOTTOM), 1)

    def place(point: Point) -> Point:
        middle, low, high = (None if value is None else y(value) for value in (point.y, point.low, point.high))
        return point._replace(x=x(point.x), y=middle, low=low, high=high)

    chart.series = [one._replace(points=list(map(place, one.points))) for one in known if one.points]
    # An axis is not rounded as a rate is: its 12.5% must not read 12%.
    tick = (lambda value: f"{value * 100:.3g}%") if label is percent else label
    chart.y_ticks = [(y(step * at), tick(step * at)) for at in range(steps + 1)]
    chart.rules = [(y(value), text) for value, text in rules]
    return x


def by_level(
    title: str,
    levels: list[int],
    series: list[Series],
    label: Callable[[float], str] = number,
    size: tuple[int, int] = (480, 170),
    rules: Sequence[tuple[float, str]] = (),
    onset: int | None = None,
) -> Chart:
    """A point's x is the position of its level in `levels`. `size` is the chart's on a wide screen."""
    chart = Chart(title, "concurrency", size[1])
    x = _draw(chart, series, (-0.5, max(len(levels), 1) - 0.5), label, rules)
    every = -(-len(levels) // (size[0] // _PIXELS_PER_TICK))
    chart.x_ticks = [(x(at), str(level)) for at, level in enumerate(levels) if at % every == 0]
    if onset is not None and onset in levels:
        chart.bands = [Band(x(levels.index(onset) - 0.5), 100, f"onset at {onset}", alarm=True)]
    return chart


def over_time(
    title: str, seconds: float, series: list[Series], stages: list[Band], label: Callable[[float], str] = number
) -> Chart:
    unit, name = (3600, "hours") if seconds > 7200 else (60, "minutes") if seconds > 180 else (1, "seconds")
    chart, seconds = Chart(title, f"{name} into the run", 130), max(seconds, 1e-3)
    x, step = _draw(chart, series, (0, seconds), label), _step(seconds / unit, 10)
    chart.x_ticks = [(x(at * step * unit), number(at * step)) for at in range(int(seconds / unit / step) + 1)]
    chart.bands = [band._replace(start=x(band.start), end=x(band.end)) for band in stages]
    return chart
