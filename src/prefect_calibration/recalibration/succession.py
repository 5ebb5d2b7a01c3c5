"""A map belongs to one version of the model, and goes when that does."""

from datetime import date, timedelta
from warnings import warn

from prefect_calibration.config import Monitor
from prefect_calibration.core.decisions import AUTOMATIC, Decision
from prefect_calibration.core.series import plain_text
from prefect_calibration.core.windows import Window, window_of
from prefect_calibration.errors import InputError
from prefect_calibration.recalibration.map import Recalibration
from prefect_calibration.recalibration.past import Past, alarms
from prefect_calibration.recalibration.register import Register


def past_at_issue(register: Register, monitor: Monitor, past: Past, window: Window) -> Past:
    """That of the version which has a map; or else of the largest with an incident."""
    if not monitor.predictions.version:
        return past
    if (known := register.active or register.candidate) and known.model:
        return past.of(known.model)
    pasts = [past.of(model) for model in past.serving(window.start)]
    return next((each for each in pasts if alarms(each, window)), pasts[0] if pasts else past)


def replaced_maps(
    register: Register, monitor: Monitor, past: Past, window: Window
) -> list[Decision]:
    """The end of the live map and of the candidate, if their version is no longer in use."""
    if not (monitor.predictions.version and (register.active or register.candidate)):
        return []
    serving, ends = past.serving(window.start), []
    before = past.serving(window_of(window.start - timedelta(days=1), monitor.window).start)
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


def map_for(
    register: Register, monitor: Monitor, on: date | None, version: str | None
) -> Recalibration:
    """The live map, unless it corrects another version's scores."""
    live, column = register.live_on(on or date.max), monitor.predictions.version
    if version is not None and not column:
        raise InputError(
            "version: the monitor cannot tell versions apart. Set predictions.version."
        )
    if column and version is None:
        cure = f"Pass the value that you write to {column!r}, as in active_map(version='v2')."
        if live:
            raise InputError(f"version: the live map corrects version {live.model} alone. {cure}")
        warn(f"Without a version, this call will fail once a map is live. {cure}", stacklevel=3)
    if column and live and live.model is None:
        raise InputError(
            "version: it is not known yet which version the live map corrects, since "
            "predictions.version is newer than the map. Run the monitor first."
        )
    if column and live and live.model != plain_text(str(version)):
        return Recalibration(scale=register.scale)
    return register.active_map(on)
