"""The artifact's calibration curve. Every flow run draws it, so it does without Matplotlib."""

import base64
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from prefect_calibration.assessment import privacy
from prefect_calibration.core.panel import Panel
from prefect_calibration.core.series import LEAST_GROUP
from prefect_calibration.families import FAMILIES

_LEFT, _TOP, _SIDE = 70, 36, 320
_NOW, _THEN, _INK = "#0b62a4", "#c46a00", "#333"


class _Point(NamedTuple):
    predicted: float
    observed: float
    lower: float
    upper: float


def curve_image(panel: Panel, reference: Panel | None) -> str | None:
    """A `data:` URL, or None if the window is too small to draw."""
    now, then = _points(panel), _points(reference) if reference else []
    if not now:
        return None
    ticks = _ticks([value for point in now + then for value in point[:2]])

    def along(value: float) -> float:
        return round(_SIDE * min(max((value - ticks[0]) / (ticks[-1] - ticks[0]), 0), 1), 1)

    def at(predicted: float, observed: float) -> str:
        return f"{_LEFT + along(predicted)},{_TOP + _SIDE - along(observed):.1f}"

    def line(points: Sequence[_Point], colour: str) -> str:
        path = " ".join(at(*point[:2]) for point in points)
        return f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>'

    band = [at(p.predicted, p.lower) for p in now] + [at(p.predicted, p.upper) for p in now[::-1]]
    diagonal = f"{at(ticks[0], ticks[0])} {at(ticks[-1], ticks[-1])}"
    scale, unit = (100, "%") if FAMILIES[panel.kind].has_events else (1, "")
    svg = "".join(
        [
            '<svg xmlns="http://www.w3.org/2000/svg" width="420" height="404" '
            'font-family="sans-serif" font-size="12"><rect width="420" height="404" fill="#fff"/>',
            *_axes(ticks, along, lambda tick: f"{round(tick * scale, 8):,.10g}{unit}"),
            f'<polyline points="{diagonal}" stroke="{_INK}" stroke-dasharray="4 4"/>',
            f'<polygon points="{" ".join(band)}" fill="{_NOW}" opacity="0.15"/>',
            line(then, _THEN),
            line(now, _NOW),
            _label(_LEFT, 22, "— This window, 95% band", "start", _NOW),
            _label(_LEFT + 165, 22, "— Reference" if then else "", "start", _THEN),
            _label(_LEFT + _SIDE, 22, "- - Perfect", "end"),
            "</svg>",
        ]
    )
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"


def _points(panel: Panel) -> list[_Point]:
    """The smooth curve where there is one, or else the deciles."""
    table = panel.tables.get("curve") or panel.tables.get("deciles")
    if not table or privacy.is_withheld(panel):
        return []
    counts = table.get("rows") or [panel.rows / 10] * len(table["predicted"])
    columns = [table[name] for name in _Point._fields]
    points = [
        _Point(x, y, y if lower is None else lower, y if upper is None else upper)
        for count, x, y, lower, upper in zip(counts, *columns, strict=True)
        if x is not None and y is not None and (count or 0) >= LEAST_GROUP
    ]
    return points if len(points) > 1 else []


def _ticks(values: Sequence[float]) -> list[float]:
    """Round numbers that span the values.

    >>> _ticks([3, 41])
    [0, 10, 20, 30, 40, 50]
    """
    low, high = min(values), max(values)
    rough = (high - low) / 5 or 1
    power = 10 ** math.floor(math.log10(rough))
    step = next(size * power for size in (1, 2, 5, 10) if size * power >= rough)
    first = math.floor(low / step)
    return [number * step for number in range(first, max(math.ceil(high / step), first + 1) + 1)]


def _axes(
    ticks: Sequence[float], along: Callable[[float], float], name: Callable[[float], str]
) -> Iterator[str]:
    bottom = _TOP + _SIDE
    for tick in ticks:
        x, y = _LEFT + along(tick), bottom - along(tick)
        yield f'<path d="M{x} {_TOP}v{_SIDE}M{_LEFT} {y}h{_SIDE}" stroke="#e4e4e4"/>'
        yield _label(x, bottom + 16, name(tick))
        yield _label(_LEFT - 6, y + 4, name(tick), "end")
    yield _label(_LEFT + _SIDE / 2, bottom + 38, "Predicted")
    yield f'<g transform="rotate(-90)">{_label(-_TOP - _SIDE / 2, 14, "Observed")}</g>'


def _label(x: float, y: float, text: str, anchor: str = "middle", colour: str = _INK) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{text}</text>'
