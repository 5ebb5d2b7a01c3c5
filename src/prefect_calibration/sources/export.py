"""A recalibration as an SQL expression over the prediction column."""

import sqlalchemy as sa

from prefect_calibration.errors import InputError
from prefect_calibration.recalibration.map import (
    BEND_LIMIT,
    LOGIT_LIMIT,
    RANGES,
    Recalibration,
    Step,
)
from prefect_calibration.sources.dialects.standard import Expression, Typed
from prefect_calibration.sources.source import Source
from prefect_calibration.stats.kinds import LOGIT_CLIP

MAX_STEPS = 3
"""An expression has no variables, so each cubic triples its length. SQLite cannot parse four."""
_LARGEST_EXPONENT = 700.0


def as_sql(recalibration: Recalibration, source: Source) -> str:
    """In the source's dialect, reading the column as the monitor does. NULL for a bad score."""
    if len(recalibration.steps) > MAX_STEPS:
        raise InputError(
            f"--format: version {recalibration.version} is {len(recalibration.steps)} cubics in "
            f"a row, and SQL is written for at most {MAX_STEPS}. Export it as JSON."
        )
    name, holds = source.rows.layout.predictions.columns[source.monitor.predictions.value]
    score = source.dialect.number(Typed(sa.column(sa.quoted_name(name, True)), holds))
    low, high = RANGES[recalibration.scale]
    is_risk = recalibration.scale in ("probability", "percent")
    x = score
    if is_risk:
        share = score if high == 1 else score / _number(high)
        risk = _clip(source, share, LOGIT_CLIP, 1 - LOGIT_CLIP)
        x = source.dialect.ln(risk / (_number(1) - risk))
    elif recalibration.scale == "logit":
        x = _clip(source, score, -LOGIT_LIMIT, LOGIT_LIMIT)
    for step in recalibration.steps:
        x = _step(source, step, x)
    if is_risk:
        # PostgreSQL raises an error where other databases round to zero or infinity.
        x = _clip(source, x, -_LARGEST_EXPONENT, _LARGEST_EXPONENT)
        x = _number(high) / (_number(1) + sa.func.exp(-x, type_=sa.Double))
    guarded = sa.case((score.between(_number(low), _number(high)), x))
    dialect = source.engine.dialect
    text = str(guarded.compile(dialect=dialect, compile_kwargs={"literal_binds": True}))
    # A percent sign in a name is doubled for drivers that would take it for a parameter.
    return text.replace("%%", "%") if "format" in dialect.paramstyle else text


def _step(source: Source, step: Step, x: Expression) -> Expression:
    line: Expression = (x if step.slope == 1 else x * _number(step.slope)) + _number(step.intercept)
    if step.is_line:
        return line
    z = _clip(source, (x - _number(step.centre)) / _number(step.spread), -BEND_LIMIT, BEND_LIMIT)
    square = sa.func.power(z, 2, type_=sa.Double)
    # With the nested parts on the left, SQLite's parser needs less of its small stack.
    return (z * _number(step.cube) + _number(step.square)) * square + line


def _clip(source: Source, value: Expression, low: float, high: float) -> Expression:
    names = ("min", "max") if source.engine.name == "sqlite" else ("least", "greatest")
    least, greatest = (getattr(sa.func, name) for name in names)
    floor = greatest(value, _number(low), type_=sa.Double)
    clipped: Expression = least(floor, _number(high), type_=sa.Double)
    return clipped


def _number(value: float) -> Expression:
    """With an exponent, which makes it a double and not a decimal in MySQL and SQL Server."""
    text = repr(float(value))
    text = text if "e" in text else f"{text.removesuffix('.0')}e0"
    return sa.literal_column(f"({text})" if text.startswith("-") else text, sa.Double)
