"""The geometry of the report's charts. The template draws them as inline SVG, coloured by the page's CSS."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from toolsoak.text import percent
from toolsoak.verdict.summary import Rate

LEFT, TOP, BOTTOM, RIGHT = 54, 22, 40, 14


class Point(NamedTuple):
    x: float
    y: float | None
    low: float | None = None
    high: float | None = None
    tip: str = ""


class Series(NamedTuple):
    name: str
    colour: str  # a CSS class
    points: list[Point]
    dots: bool = True


@dataclass
class Chart:
    """Everything is in pixels."""

    title: str
    x_label: str
    width: int
    height: int
    series: list[Series] = field(default_factory=list)
    x_ticks: list[tuple[float, str]] = field(default_factory=list)
    y_ticks: list[tuple[float, str]] = field(default_factory=list)
    rules: list[tuple[float, str]] = field(default_factory=list)  # horizontal
    bands: list[tuple[float, float, str]] = field(default_factory=list)  # vertical


def rate_point(x: float, rate: Rate, label: str) -> Point:
    tip = f"{label}: {rate.events:,} of {rate.trials:,}, {percent(rate.low)} to {percent(rate.high)}"
    return Point(x, rate.rate, rate.low, rate.high, tip)


def _step(span: float, count: int) -> float:
    rough = span / count
    power = 10.0 ** math.floor(math.log10(rough))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * 0.999)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _draw(
    chart: Chart,
    series: list[Series],
    extent: tuple[float, float],
    label: Callable[[float], str],
    rules: Sequence[tuple[float, str]] = (),
) -> Callable[[float], float]:
    heights = [
        value for one in series for point in one.points if point.y is not None for value in (point.y, point.high or 0)
    ]
    step = _step(max(heights, default=0) or (0.01 if label is percent else 1), 4)
    steps = max(1, math.ceil(max(heights, default=0) / step - 1e-9))

    def x(value: float) -> float:
        return round(LEFT + (value - extent[0]) / (extent[1] - extent[0]) * (chart.width - LEFT - RIGHT), 1)

    def y(value: float) -> float:
        return round(chart.height - BOTTOM - value / (step * steps) * (chart.height - TOP - BOTTOM), 1)

    for one in series:
        known = (point for point in one.points if point.y is not None)
        points = [Point(x(p.x), *(None if v is None else y(v) for v in (p.y, p.low, p.high)), p.tip) for p in known]  # type: ignore[arg-type, call-arg]
        if points:
            chart.series.append(one._replace(points=points))
    chart.y_ticks = [(y(step * at), label(step * at)) for at in range(steps + 1)]
    chart.rules = [(y(value), text) for value, text in rules]
    return x


def by_level(
    title: str,
    levels: list[int],
    series: list[Series],
    label: Callable[[float], str] = number,
    size: tuple[int, int] = (480, 240),
    rules: Sequence[tuple[float, str]] = (),
    onset: int | None = None,
) -> Chart:
    """A point's x is the position of its level in `levels`."""
    chart = Chart(title, "concurrency", *size)
    x = _draw(chart, series, (-0.5, max(len(levels), 1) - 0.5), label, rules)
    every = -(-len(levels) // 16)
    chart.x_ticks = [(x(at), str(level)) for at, level in enumerate(levels) if at % every == 0]
    if onset in levels:
        chart.bands = [(x(levels.index(onset or 0) - 0.5), x(len(levels) - 0.5), f"onset at {onset}")]
    return chart


def over_time(
    title: str,
    seconds: float,
    series: list[Series],
    stages: list[tuple[float, float, str]],
    label: Callable[[float], str] = number,
    size: tuple[int, int] = (980, 200),
) -> Chart:
    unit, name = (3600, "hours") if seconds > 7200 else (60, "minutes") if seconds > 180 else (1, "seconds")
    chart, seconds = Chart(title, f"{name} into the run", *size), max(seconds, 1e-3)
    x, step = _draw(chart, series, (0, seconds), label), _step(seconds / unit, 10)
    chart.x_ticks = [(x(at * step * unit), number(at * step)) for at in range(int(seconds / unit / step) + 1)]
    # A stage is named where its name fits.
    chart.bands = [(x(a), x(b), text if x(b) - x(a) > 6 * len(text) else "") for a, b, text in stages]
    return chart
