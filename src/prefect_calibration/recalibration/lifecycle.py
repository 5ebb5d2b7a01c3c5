"""Decides, window by window, when to propose, reject, approve or retire a recalibration.

Each decision uses only what was known when its window matured. One run over a long history
therefore produces the same recalibrations as a separate run after every window.
"""

from dataclasses import dataclass, replace
from datetime import date, timedelta

from prefect_calibration.config import Monitor
from prefect_calibration.core.decisions import AUTOMATIC_ACTOR, Approver, Decision
from prefect_calibration.core.evidence import DiscriminationEvidence
from prefect_calibration.core.series import ALL
from prefect_calibration.core.windows import Window, window_of
from prefect_calibration.errors import InputError
from prefect_calibration.recalibration.approval import approve, check_settings
from prefect_calibration.recalibration.candidate import find_recalibration, find_removal, with_offer
from prefect_calibration.recalibration.guardrails import SEGMENT_ADVICE
from prefect_calibration.recalibration.history import (
    ModelHistory,
    broken_input_cause,
    has_lost_outcomes,
    maturity_date,
    open_calibration_incidents,
    open_discrimination_incident,
    span_of,
)
from prefect_calibration.recalibration.objections import (
    explanation_other_than_model,
    find_objection,
)
from prefect_calibration.recalibration.review import (
    WindowReview,
)
from prefect_calibration.recalibration.trial import propose, retest_candidate
from prefect_calibration.registry.records import Registry
from prefect_calibration.text.calibration import REVERSED_SCORES_NOTE, describe_cause_rows

NO_DISCRIMINATION_NOTE = (
    "The scores no longer rank the outcomes, and a recalibration cannot repair that."
)
LOST_OUTCOMES_NOTE = (
    "Outcomes have gone missing, and they could account for the error. Restore them first, because "
    "a recalibration would be wrong if they do."
)
MANUAL_PROPOSAL_NOTE = "An incident is open. `recalibration propose` fits a recalibration for it."


@dataclass(frozen=True)
class ProposalRequest:
    """Holds the options of a user's request to fit a candidate recalibration.

    Attributes:
        since: The first day of the windows to fit on. By default, the fit starts where the open
            incident began, or else at the end of the reference.
        force: Whether to replace any existing candidate, and to skip the safety checks that could
            decline the fit.
    """

    since: date | None = None
    force: bool = False


def advance_lifecycle(
    registry: Registry,
    monitor: Monitor,
    history: ModelHistory,
    today: date,
    request: ProposalRequest | None = None,
) -> Registry:
    """Make the recalibration decisions for each newly judged window, and return the new registry.

    The function returns early when a recalibration goes live or stops being live. The served scores
    change on that day, so the verdicts of later windows are out of date. The caller must then judge
    those windows again, and call this function again.

    Args:
        request: A user's request for a candidate, which is handled after the last window.
    """
    check_settings(registry, monitor)
    for window in _windows_to_examine(registry, history):
        if endings := retire_for_replaced_versions(registry, monitor, history, window):
            registry = replace(
                registry.with_decisions(*endings).with_note(None), last_examined=window.start
            )
            if endings[-1].kind == "retired":
                return registry
        decision_count = len(registry.decisions)
        model_history = history_to_recalibrate(registry, monitor, history, window)
        registry = replace(
            _examine_window(registry, monitor, model_history, window), last_examined=window.start
        )
        # If the source logs raw scores, the approval can be backdated to the day on which the
        # window matured, because the monitor applies the recalibration itself.
        if (
            monitor.recalibration.logged == "raw"
            and len(registry.decisions) > decision_count
            and _can_auto_approve(registry, monitor)
        ):
            return _auto_approve(registry, monitor, min(maturity_date(monitor, window), today))
    if _can_auto_approve(registry, monitor):
        return _auto_approve(registry, monitor, today)
    if request and history.windows:
        history = history_to_recalibrate(registry, monitor, history, history.windows[-1])
    return _handle_request(registry, monitor, history, request) if request else registry


def _windows_to_examine(registry: Registry, history: ModelHistory) -> list[Window]:
    """Return the judged windows that still have to be examined for recalibration.

    The last window that was examined is included again, because its outcomes may have changed.
    """
    return [
        window for window in history.windows if window.start >= (registry.last_examined or date.min)
    ]


def _examine_window(
    registry: Registry, monitor: Monitor, history: ModelHistory, window: Window
) -> Registry:
    """Make the recalibration decisions for one window, and return the updated registry.

    An existing candidate is tested again. A better one is then looked for if an incident is open,
    a recalibration is live or a candidate is waiting, unless proposals are set to be manual.
    """
    review = _review(registry, monitor, history, window)
    if reason := _reason_to_decline(history, window):
        return _decline(review, reason)
    registry = retest_candidate(review)
    review, candidate = replace(review, registry=registry), registry.candidate
    if candidate and candidate.state == "shadow":
        return registry
    if any(record.own_span.end >= window.end for record in registry.records):
        return registry
    incidents = (
        [] if _has_switched_since(registry, window) else open_calibration_incidents(history, window)
    )
    if monitor.recalibration.propose == "manual":
        return registry.with_note(MANUAL_PROPOSAL_NOTE) if incidents and not candidate else registry
    segments = {each.segment for each in incidents}
    confined_to = [] if ALL in segments else sorted(segments)
    confined_note = (
        f"No new recalibration is proposed. The error is confined to {', '.join(confined_to)}, and "
        f"one would change everyone's predictions. {SEGMENT_ADVICE}"
    )
    is_following = bool(candidate or registry.active)
    if not (review.incident or is_following):
        return registry.with_note(confined_note) if confined_to else registry
    offer = find_removal(review) or find_recalibration(review)
    if isinstance(offer, str):
        if candidate or not incidents:
            return registry
        objection = review.incident and explanation_other_than_model(review, review.incident.since)
        return registry.with_note(objection.note if objection else offer)
    if confined_to and not (offer.fit.map.offsets or is_following):
        return registry.with_note(confined_note)
    if objection := find_objection(review, offer.fit.map, span_of(offer.fitted_on)):
        return registry if candidate else registry.with_note(objection.note, objection.advice)
    return with_offer(review, offer)


def _review(
    registry: Registry, monitor: Monitor, history: ModelHistory, window: Window
) -> WindowReview:
    """Return the review of a window, with the incident that can prompt a candidate.

    That is the incident of the segment `all`. If `recalibration.by` is set and `all` has none, it
    is the oldest incident of any segment.
    """
    incidents = sorted(
        (
            each
            for each in open_calibration_incidents(history, window)
            if each.segment == ALL or monitor.recalibration.by
        ),
        key=lambda each: (each.segment != ALL, each.opened),
    )
    is_current = incidents and not _has_switched_since(registry, window)
    return WindowReview(registry, monitor, history, window, incidents[0] if is_current else None)


def _reason_to_decline(history: ModelHistory, window: Window) -> str | None:
    """Return why a recalibration cannot fix the problem in a window, or None if it might.

    There are three such reasons: outcomes have gone missing, the error comes from faulty values in
    a feature, or the model has lost discrimination.
    """
    if has_lost_outcomes(history, window):
        return LOST_OUTCOMES_NOTE
    if cause := broken_input_cause(history, window):
        return (
            "A broken input seems to explain the error, which is in "
            f"{describe_cause_rows(cause)}. Repair the input first, because a recalibration would "
            "be wrong once it is repaired. If the values are right, `recalibration propose "
            "--force` fits one."
        )
    if incident := open_discrimination_incident(history, window):
        # A recalibration would flatten the scores to the event rate. That would lower the loss, and
        # so look like an improvement.
        is_reversed = (
            isinstance(incident.evidence, DiscriminationEvidence) and incident.evidence.reversed
        )
        return REVERSED_SCORES_NOTE if is_reversed else NO_DISCRIMINATION_NOTE
    return None


def _decline(review: WindowReview, explanation: str) -> Registry:
    """Record `explanation` as the reason not to recalibrate, and reject any existing candidate.

    If the candidate was proposed with `--force`, its trial continues instead, and `explanation` is
    not recorded.
    """
    registry = review.registry
    if candidate := registry.candidate:
        if candidate.is_forced:
            return retest_candidate(review)
        reason = f"Withdrawn. {explanation}"
        registry = registry.with_decisions(review.decision("rejected", candidate.number, reason))
    return registry.with_note(f"No new recalibration is proposed. {explanation}")


def _handle_request(
    registry: Registry, monitor: Monitor, history: ModelHistory, request: ProposalRequest
) -> Registry:
    """Fit a candidate because a user asked for one, or record why none can be fitted.

    An existing candidate is replaced only if `request.force` is true.
    """
    if not history.windows:
        return registry.with_note("Waiting for the first window after the reference to be judged.")
    window = history.windows[-1]
    if request.since and request.since > window.start:
        raise InputError(f"--since: the last judged window starts on {window.start}.")
    review = _review(registry, monitor, history, window)
    if candidate := registry.candidate:
        if request.since and not request.force:
            raise InputError(
                f"--since: recalibration {candidate.number} is still a candidate. Add --force to "
                "replace it."
            )
        if not request.force:
            return registry
        withdrawal = review.decision(
            "rejected", candidate.number, "Withdrawn: another fit was asked for."
        )
        review = replace(review, registry=registry.with_decisions(withdrawal))
    if not request.force and (explanation := _reason_to_decline(history, window)):
        return _decline(review, explanation)
    first = registry.active.own_span.end if registry.active else history.windows[0].start
    since = request.since or (review.incident.since if review.incident else first)
    return propose(review, since, force=request.force)


def _has_switched_since(registry: Registry, window: Window) -> bool:
    """Return whether the live recalibration changed after a window began.

    If so, the window's incidents concern scores that are no longer served.
    """
    return any(activation.day > window.start for activation in registry.activations)


def _can_auto_approve(registry: Registry, monitor: Monitor) -> bool:
    """Return whether a candidate has passed its trial and the monitor approves automatically."""
    candidate = registry.candidate
    return monitor.recalibration.approval == "auto" and bool(
        candidate and candidate.state == "ready"
    )


def _auto_approve(registry: Registry, monitor: Monitor, day: date) -> Registry:
    """Approve the candidate from `day`, or from the day of the latest decision if that is later."""
    # A run with an earlier as-of day must not put a recalibration live before its data end.
    day = max(day, *(decision.day for decision in registry.decisions))
    return approve(registry, monitor, len(registry.records), Approver(AUTOMATIC_ACTOR, day))


def history_to_recalibrate(
    registry: Registry, monitor: Monitor, history: ModelHistory, window: Window
) -> ModelHistory:
    """Return the history of the model version that is to be recalibrated, as of `window`.

    If the monitor has no model versions, `history` is returned unchanged. Otherwise the version is
    the first of these that exists:

    - The version of the live recalibration or, if none is live, of the candidate.
    - Of the versions in use that have an open calibration incident, the one with the most rows.
    - Of all the versions in use, the one with the most rows.
    """
    if not monitor.predictions.version:
        return history
    if (record := registry.active or registry.candidate) and record.model:
        return history.for_version(record.model)
    histories = [
        history.for_version(model) for model in history.timelines.versions_in_use(window.start)
    ]
    return next(
        (each for each in histories if open_calibration_incidents(each, window)),
        histories[0] if histories else history,
    )


def retire_for_replaced_versions(
    registry: Registry, monitor: Monitor, history: ModelHistory, window: Window
) -> list[Decision]:
    """Return the decisions that end the recalibrations of a model version that has been replaced.

    Each recalibration corrects one model version. If that version is no longer in use in `window`,
    a candidate is rejected, and a live recalibration stops being live.
    """
    if not (monitor.predictions.version and (registry.active or registry.candidate)):
        return []
    serving, decisions = history.timelines.versions_in_use(window.start), []
    served_before = history.timelines.versions_in_use(
        window_of(window.start - timedelta(days=1), monitor.window).start
    )
    day = max(window.start, *(decision.day for decision in registry.decisions))
    for record in filter(None, (registry.candidate, registry.active)):
        # A user can put a recalibration live again for a model version that has come back into use,
        # before any mature window shows that version's return.
        is_awaited = record.decisions[-1].day > window.start and record.model not in served_before
        if record.model in serving or is_awaited:
            continue
        reason = (
            f"It corrects {f'version {record.model}' if record.model else 'an earlier version'} "
        )
        reason += "of the model, which has been replaced."
        if record.state == "active":
            decisions.append(Decision("retired", day, reason, AUTOMATIC_ACTOR, record.number))
        else:
            decisions.append(Decision("rejected", day, f"Withdrawn. {reason}", None, record.number))
    return decisions
