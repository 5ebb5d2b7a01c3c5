"""A map belongs to one version of the model, and goes when that does."""

from datetime import timedelta

from prefect_calibration.config import Monitor
from prefect_calibration.core.decisions import AUTOMATIC, Decision
from prefect_calibration.core.windows import Window, window_of
from prefect_calibration.maps.register import Register
from prefect_calibration.recalibration.history import ModelHistory, alarms


def history_at_issue(
    register: Register, monitor: Monitor, history: ModelHistory, window: Window
) -> ModelHistory:
    """That of the version which has a map; or else of the largest with an incident."""
    if not monitor.predictions.version:
        return history
    if (known := register.active or register.candidate) and known.model:
        return history.of(known.model)
    histories = [history.of(model) for model in history.timelines.serving(window.start)]
    return next(
        (each for each in histories if alarms(each, window)), histories[0] if histories else history
    )


def replaced_maps(
    register: Register, monitor: Monitor, history: ModelHistory, window: Window
) -> list[Decision]:
    """The end of the live map and of the candidate, if their version is no longer in use."""
    if not (monitor.predictions.version and (register.active or register.candidate)):
        return []
    serving, ends = history.timelines.serving(window.start), []
    before = history.timelines.serving(
        window_of(window.start - timedelta(days=1), monitor.window).start
    )
    day = max(window.start, *(decision.day for decision in register.decisions))
    for each in filter(None, (register.candidate, register.active)):
        # A map can be put live again for a version whose return has yet to mature.
        is_awaited = each.decisions[-1].day > window.start and each.model not in before
        if each.model in serving or is_awaited:
            continue
        reason = f"It corrects {f'version {each.model}' if each.model else 'an earlier version'} "
        reason += "of the model, which has been replaced."
        if each.state == "active":
            ends.append(Decision("retired", day, reason, AUTOMATIC, each.number))
        else:
            ends.append(Decision("rejected", day, f"Withdrawn. {reason}", None, each.number))
    return ends
