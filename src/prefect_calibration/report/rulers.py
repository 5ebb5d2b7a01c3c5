"""A chart's ticks, grid and axis labels as SVG. Matplotlib spends half a chart's time on them."""

from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.axis import Axis

from prefect_calibration.report.style import GREY, MUTED, RULE

_TEXT = Markup('<text transform="translate({:.1f} {:.1f}){}" text-anchor="{}">{}</text>')
_LETTER = 5.2
"""About the width of a digit, in points."""


def take_rulers(ax: Axes, width: float, height: float) -> Markup:
    """Hide both axes of a figure of this size in points, and return them, to lie under it."""
    box = ax.get_position()
    left, right = box.x0 * width, box.x1 * width
    top, bottom = (1 - box.y1) * height, (1 - box.y0) * height
    across = _ticks(ax.xaxis, ax.get_xlim(), left, right)
    up = _ticks(ax.yaxis, ax.get_ylim(), bottom, top)
    aside = max(left - 13 - _LETTER * max((len(label) for _, label in up), default=0), 9)
    texts = [
        *((x, bottom + 13.5, "", "middle", label) for x, label in across),
        *((left - 6, y + 3.2, "", "end", label) for y, label in up),
        ((left + right) / 2, bottom + 27, "", "middle", ax.get_xlabel()),
        (aside, (top + bottom) / 2, " rotate(-90)", "middle", ax.get_ylabel()),
    ]
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_visible(False)
    return Markup(
        '<path d="{}" stroke="{}" stroke-width=".7"/><path d="{}" stroke="{}" stroke-width=".8"/>'
        '<g fill="{}" font-size="9">{}</g>'
    ).format(
        "".join(f"M{left:.1f} {y:.1f}H{right:.1f}" for y, _ in up),
        RULE,
        "".join(f"M{x:.1f} {bottom:.1f}v3" for x, _ in across),
        GREY,
        MUTED,
        Markup().join(_TEXT.format(*text) for text in texts if text[-1]),
    )


def _ticks(
    axis: Axis, limits: tuple[float, float], start: float, end: float
) -> list[tuple[float, str]]:
    values = list(axis.get_majorticklocs())
    shares = [(value - limits[0]) / (limits[1] - limits[0]) for value in values]
    return [
        (start + share * (end - start), label)
        for share, label in zip(
            shares, axis.get_major_formatter().format_ticks(values), strict=True
        )
        if -1e-9 <= share <= 1 + 1e-9
    ]
