"""Assesses a monitor's current state."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta

from prefect_calibration.assessment import privacy
from prefect_calibration.assessment.impact import Figures, describe_mixed_scores, with_cost
from prefect_calibration.config import Monitor
from prefect_calibration.config.values import next_run
from prefect_calibration.core.evidence import CalibrationEvidence, LimitEvidence
from prefect_calibration.core.findings import Assessment
from prefect_calibration.core.series import ALL, OVERALL, Series
from prefect_calibration.core.tally import Tally
from prefect_calibration.core.verdicts import (
    CALIBRATION_KINDS,
    UNJUDGED_STATUSES,
    Incident,
    Verdict,
    WindowResult,
    severity,
)
from prefect_calibration.core.windows import DAY, Window, add_duration, midnight, window_of
from prefect_calibration.registry.records import Registry
from prefect_calibration.stats.discrimination import is_no_better_than_chance
from prefect_calibration.storage.database import StoreTransaction
from prefect_calibration.text.advice import (
    ADVICE,
    HEADLINES,
    RECALIBRATE,
    WAIT_FOR_RECOVERY,
    advice_for,
    deployment_advice,
)
from prefect_calibration.text.calibration import assumption_note, cause_summary, with_cause
from prefect_calibration.text.evidence import reason_under_label
from prefect_calibration.text.formatting import (
    format_day,
    format_interval,
    format_ratio,
    join_names,
    pluralise,
    prefix_with_label,
)
from prefect_calibration.text.labels import STATE_LABELS, STATUS_LABELS
from prefect_calibration.text.models import net_benefit_warning
from prefect_calibration.text.status import (
    acknowledger_names,
    describe_acknowledgement,
    describe_served,
    prefix_with_segment,
)
from prefect_calibration.timeline.periods import Period
from prefect_calibration.timeline.windows import TallyCache, TimelineBuilder, version_arrivals

_WINDOWS_PER_READ = 8


def next_judgement_time(monitor: Monitor, latest: Window | None) -> datetime | None:
    """Return the time of the scheduled run that will judge the window after `latest`.

    Return None if no window has been judged yet, or if the next window ends after the monitor's
    `until` date.
    """
    if latest is None:
        return None
    end = window_of(latest.end, monitor.window).end
    if monitor.until and end > monitor.until:
        return None
    matures_at = add_duration(
        midnight(end, monitor.zone).astimezone(monitor.zone), monitor.outcomes.delay
    )
    return next_run(monitor.schedule, matures_at - timedelta(seconds=1))


def missed_run_date(monitor: Monitor, latest: Window | None, last_run: datetime) -> date | None:
    """Return the due date of a run that is more than a day overdue, or None if no run is.

    Args:
        latest: The latest window that has been judged, if any.
        last_run: The start time of the latest run, in UTC.
    """
    now, due = datetime.now(UTC), next_judgement_time(monitor, latest)
    if due and now > due + DAY:
        return due.date()
    if latest and not due:
        return None
    last_started = last_run.replace(tzinfo=UTC).astimezone(monitor.zone)
    # A monitor with the default schedule may be run by an external scheduler, perhaps weekly, so
    # only an explicit schedule shows when a run was expected.
    if "schedule" in monitor.model_fields_set:
        expected = next_run(monitor.schedule, last_started)
        return expected.date() if now > expected + DAY else None
    if latest:
        return None
    end = window_of(last_started.date(), monitor.window).end
    return end if datetime.now(monitor.zone).date() > end + DAY else None


def assess(
    stored: StoreTransaction,
    latest: Sequence[WindowResult],
    open_incidents: Sequence[Incident],
    registry: Registry,
    *,
    tallies: TallyCache | None = None,
    is_past: bool = False,
) -> Assessment:
    """Return the monitor's current assessment, from its results and the health of its runs.

    A failed or overdue run overrides the state that the results give. An alert that could not be
    delivered adds a warning.

    Args:
        latest: The result of each series in the latest window, with the segment `all` first.
        is_past: Whether the store is viewed as of an earlier day. If so, no run counts as overdue.
    """
    timelines = TimelineBuilder.for_judged_windows(stored, tallies)
    assessment = _Assessor(timelines, latest, open_incidents, registry).assess_model()
    if any(alert.attempts for alert in stored.outbox.pending_deliveries()):
        # A delivery error can name hosts and quote values. It is left out of the warning, because
        # the warning appears in reports that people share.
        warning = "An alert could not be delivered, so some people have not been told."
        assessment = replace(assessment, warnings=[f"{warning} The command “status” says why."])
    run = stored.runs.latest()
    if run and run.state == "failed":
        since = (stored.runs.failing_since() or run.started_at).date()
        return with_failure(assessment, run.message or "", since)
    if (
        run
        and not is_past
        and (due := missed_run_date(stored.monitor, assessment.window, run.started_at))
    ):
        reason = f"A run was due on {format_day(due)}, and nothing has been judged since."
        step = "Check that the monitor is running. Until it is, the model is not being monitored."
        return _with_interruption(assessment, "stopped", due, reason, step)
    return assessment


def with_failure(assessment: Assessment, message: str, since: date) -> Assessment:
    """Return the assessment in the state `failed`, saying that the results may be incomplete.

    Args:
        message: The error message of the failed run.
        since: The day since which runs have been failing.
    """
    reason = "Its last run failed, so these results may be incomplete."
    step = "Fix the cause of the failure, which the run's log and the command “status” both give."
    failed = _with_interruption(assessment, "failed", since, reason, step)
    return replace(failed, error=f"{message}{_last_status_sentence(assessment)}")


def unreadable_assessment(error: str) -> Assessment:
    """Return the assessment of a monitor whose settings file or store cannot be read."""
    reason = "Its file or its store cannot be read. The command “status” gives the cause."
    return Assessment("unreadable", HEADLINES["unreadable"], [reason], error=error)


def _with_interruption(
    assessment: Assessment, state: str, since: date, reason: str, first_step: str
) -> Assessment:
    """Return a copy of the assessment that reports a failed or overdue run first.

    The run's problem sets the state and headline, and goes ahead of the other reasons and advice,
    because the results may be out of date until it is fixed.
    """
    needs_no_action = assessment.state in ("ok", "inconclusive", "watch") and not assessment.ready
    return replace(
        assessment,
        state=state,
        since=since,
        headline=HEADLINES[state],
        reasons=[f"{reason}{_last_status_sentence(assessment)}", *assessment.reasons],
        cost=None,
        context=(),
        advice=[first_step, *(() if needs_no_action else assessment.advice)],
        is_acknowledged=False,
    )


def _last_status_sentence(assessment: Assessment) -> str:
    """Return a sentence that names the assessment's state, or "" if no window has been judged."""
    return (
        f" Its last status: {STATE_LABELS[assessment.state].lower()}." if assessment.window else ""
    )


def without_version_prefix(incident: Incident, series: Series | None) -> Incident:
    """Return the incident with the model version moved from its segment name to its reasons.

    For example, the segment name `v2 / site=East` becomes `site=East`, and the first reason then
    starts with "Version v2:". An incident that is not specific to a model version is returned
    unchanged.
    """
    if series is None or not series.version:
        return incident
    reasons = [
        prefix_with_label(f"Version {series.version}", incident.reasons[0]),
        *incident.reasons[1:],
    ]
    return replace(incident, segment=series.served.name, reasons=reasons)


class _Assessor:
    """Builds an assessment from a monitor's latest verdicts, open incidents and recalibrations.

    Attributes:
        latest: The results in the latest window, except those of individual model versions.
        overall: The result of the segment `all` in the latest window, or None if no window has been
            judged.
        stored_names: Maps each open incident's id to its full series name, which includes any model
            version.
        incidents: The open incidents, with any model version removed from their segment names.
    """

    def __init__(
        self,
        timelines: TimelineBuilder,
        latest: Sequence[WindowResult],
        open_incidents: Sequence[Incident],
        registry: Registry,
    ) -> None:
        self.timelines, self.stored, self.registry = timelines, timelines.stored, registry
        self.monitor = timelines.monitor
        self.latest = [each for each in latest if not each.series.version]
        self.overall = latest[0] if latest else None
        self.stored_names = {each.id: each.segment for each in open_incidents}
        series = self.stored.series_by_name()
        self.incidents = [without_version_prefix(i, series.get(i.segment)) for i in open_incidents]
        row_counts = {item.window.start: item.row_counts for item in self.timelines.windows}
        self.disclosure = privacy.DisclosureControl(row_counts)

    def assess_model(self) -> Assessment:
        """Return the assessment that the results give, ignoring whether runs failed or are late."""
        assessment = self._assess_overall(self.overall) if self.overall else self._assess_unjudged()
        worst = min(self.incidents, key=lambda each: each.urgency, default=None)
        # The latest verdict on the segment `all` must not hide an open incident that is worse.
        if worst and (
            not self.overall or worst.urgency <= (severity(assessment.state), False, ALL)
        ):
            assessment = self._lead_with_incident(worst, assessment)
        due = next_judgement_time(self.monitor, assessment.window)
        candidate = self.registry.candidate
        assessment = replace(
            assessment,
            ended=assessment.window.end - DAY if assessment.window and not due else None,
            due=due.date() if due else None,
            ready=candidate.number if candidate and candidate.state == "ready" else None,
            acknowledged_by=acknowledger_names(self.incidents),
            is_acknowledged={bool(each.acknowledged) for each in self.incidents} == {True},
        )
        for amend in (
            self._with_figures,
            self._with_served_versions,
            self._with_segment_notes,
            self._with_recalibration_advice,
            self._with_discrimination_advice,
            self._with_acknowledgements,
        ):
            assessment = amend(assessment)
        next_check = f" The next {self.monitor.window} is checked as usual." if due else ""
        return replace(assessment, advice=assessment.advice or [f"Nothing.{next_check}"])

    def _assess_unjudged(self) -> Assessment:
        """Return the assessment of a monitor that has not judged any window yet."""
        reasons = ["No window has been judged with these settings yet."]
        if not self.stored.runs.latest():
            reasons = ["It has never run."]
        reasons.append("A window is judged once it has ended and outcomes.delay has passed.")
        if self.timelines.validation_sets:
            reasons.append("Until then, scores and features are compared with the validation set.")
        return Assessment("new", HEADLINES["new"], reasons, ADVICE["new"])

    def _assess_overall(self, overall: WindowResult) -> Assessment:
        """Return an assessment based on the latest verdict on the segment `all`."""
        verdict, status = overall.verdict, overall.verdict.status
        headline = HEADLINES[status]
        evidence = verdict.evidence
        reasons = privacy.safe_reasons(overall)
        overall_alarms = [
            each
            for each in self.incidents
            if each.kind in CALIBRATION_KINDS and each.segment == ALL
        ]
        is_shown, context = reasons == list(verdict.reasons), []
        if is_shown:
            reasons[0] = reason_under_label(verdict, self.monitor.family, self.monitor.window)
        if status == "reference":
            reasons = [
                "All data so far belong to the reference, with which later data are compared."
            ]
        elif (
            status in CALIBRATION_KINDS
            and overall_alarms
            and all(isinstance(i.evidence, LimitEvidence) for i in overall_alarms)
        ):
            headline = "The model has crossed a limit that was set for it"
        elif explained := [
            i.evidence for i in overall_alarms if i.kind == status and i.evidence.was_cause_searched
        ]:
            evidence = evidence.updated(cause=explained[-1].cause, no_cause=explained[-1].no_cause)
            if is_shown and evidence.cause:
                context.append(cause_summary(evidence.cause))
            elif is_shown:
                reasons = with_cause(reasons, evidence)
        since = self.stored.verdicts.status_since(ALL, status)
        advice = advice_for(status, evidence)
        return Assessment(
            status,
            headline,
            reasons,
            advice,
            since=since,
            status=status,
            window=verdict.window,
            context=context,
        )

    def _lead_with_incident(self, incident: Incident, base: Assessment) -> Assessment:
        """Return a copy of `base` whose state, headline and first reason describe the incident."""
        updated = replace(base, since=incident.since, incident=incident.id)
        if (incident.kind, incident.segment) == (base.state, ALL) and not incident.is_recent:
            return updated
        label, is_segment = STATE_LABELS[base.state].lower(), incident.segment != ALL
        headline, incident_reasons = HEADLINES[incident.kind], self._current_reasons(incident)
        evidence, context = incident.evidence, []
        if (latest := self._latest_verdict_on(incident)) and type(latest.evidence) is type(
            evidence
        ):
            evidence = latest.evidence.updated(cause=evidence.cause)
        advice = advice_for(incident.kind, evidence, is_segment=is_segment)
        if (
            evidence.cause
            and incident.kind in CALIBRATION_KINDS
            and not self.disclosure.is_withheld(incident)
        ):
            context.append(cause_summary(evidence.cause))
        if is_segment:
            affected_segments = {
                each.segment for each in self.incidents if each.kind == incident.kind
            }
            headline += f" in {pluralise(len(affected_segments), 'segment')}"
            reasons = [
                prefix_with_segment(
                    incident_reasons[0], self.disclosure.safe_name(incident.segment)
                ),
                *incident_reasons[1:],
            ]
            context.append(f"All cases together: {label}.")
        elif incident.is_recent and self.overall:
            reasons = [*incident_reasons, f"The latest mature {self.monitor.window}: {label}."]
        elif incident.is_recent:
            reasons = [*incident_reasons, base.reasons[0]]
        else:
            reasons = [incident_reasons[0], *base.reasons]
        if not is_segment and self.overall:
            # An inconclusive verdict's advice to wait would contradict the incident's advice.
            own_advice = base.advice if base.state != "inconclusive" else []
            advice = list(dict.fromkeys([*advice, *own_advice]))
        return replace(
            updated,
            state=incident.kind,
            status=incident.kind,
            segment=self.stored_names[incident.id],
            is_recent=incident.is_recent,
            headline=headline,
            reasons=reasons,
            context=context,
            advice=advice,
        )

    def _with_figures(self, assessment: Assessment) -> Assessment:
        """Choose the rows that every figure describes, and say what their errors cost.

        They are the rows on which the leading verdict rests, so that its sentence and the page's
        figures agree. If no verdict on calibration leads, they are the latest usable windows.
        """
        leading = next((i for i in self.incidents if i.id == assessment.incident), None)
        name, verdict = ALL, self.overall.verdict if self.overall else None
        if leading and leading.kind in CALIBRATION_KINDS:
            name, verdict = leading.segment, self._latest_verdict_on(leading)
        evidence = verdict.evidence if verdict else None
        if not (
            verdict and isinstance(evidence, CalibrationEvidence) and evidence.since > date.min
        ):
            span = self._latest_span()
            classes = self.monitor.predictions.classes
            series = Series(target=classes[0][0]) if classes and span else OVERALL
            return replace(assessment, span=span, figures_of=series.name)
        series = self.stored.windows.series.get(name, OVERALL)
        series = replace(series, model=evidence.version, target=evidence.target)
        span = Window(evidence.measured_from or evidence.since, verdict.window.end)
        figures = Figures.pool(self.timelines, series, span)
        assessment = replace(assessment, span=span, figures_of=series.name)
        if assessment.state != verdict.status or not figures.panel.rows:
            return assessment
        if privacy.must_suppress(figures.panel):
            if verdict.status == "too_few_events":
                return assessment
            notice = privacy.notice_for(evidence)
            return replace(
                assessment, reasons=[prefix_with_segment(notice, self.disclosure.safe_name(name))]
            )
        if series.target and leading:
            headline = f"{assessment.headline}, for the class {series.target}"
            assessment = replace(assessment, headline=headline)
        assessment = with_cost(assessment, figures, self.monitor, evidence)
        context = [*assessment.context, *describe_mixed_scores(self.registry, span)]
        if (
            leading
            and name == leading.segment
            and (count := self._calibrated_windows(series, leading, evidence))
        ):
            unit = self.monitor.window
            latest = f"{pluralise(count, unit)} look" if count > 1 else f"{unit} looks"
            context.append(
                f"The latest {latest} calibrated. The incident will close once further {unit}s "
                "make the recovery clear."
            )
            advice = [WAIT_FOR_RECOVERY if s == RECALIBRATE else s for s in assessment.advice]
            assessment = replace(assessment, advice=advice)
        return replace(assessment, context=context)

    def _calibrated_windows(
        self, series: Series, incident: Incident, evidence: CalibrationEvidence
    ) -> int:
        """Return how many of the latest windows look calibrated despite an incident, or else 0.

        The fewest windows that hold enough data are pooled. They look calibrated if their error is
        under half the tolerance.
        """
        family = self.monitor.family.single_class_family
        if evidence.indicator not in ("level", "slope") or not self.overall:
            return 0
        start = window_of(incident.opened, self.monitor.window).end
        start = max(start, evidence.measured_from or start)
        periods = self.timelines.periods(series, Window(start, self.overall.verdict.window.end))
        tallies = [each.tally for each in reversed(periods) if each.is_usable]
        for count in range(1, len(tallies) + 1):
            if (
                family.tally_sample_size(tally := Tally.sum(tallies[:count]))
                >= family.min_sample_size
            ):
                metrics = family.panel(tally, ()).metrics
                level, slope = metrics[family.intercept_metric].value, metrics["slope"].value
                errors = {"level": level, "slope": None if slope is None else slope - 1}
                is_calibrated = all(
                    (error := errors[name]) is not None
                    and abs(error) < (evidence.tolerance.get(name) or 0) / 2
                    for name in {"level", evidence.indicator}
                )
                return count if is_calibrated else 0
        return 0

    def _current_reasons(self, incident: Incident) -> list[str]:
        """Return the most up-to-date sentences that describe an open incident.

        They come from the latest verdict that reports the incident's kind of problem in its
        segment. If there is none, as in the recent days, they are those from when it opened.
        """
        verdict = self._latest_verdict_on(incident)
        if verdict is None:
            return self.disclosure.describe_incident(incident)
        result = next((each for each in self.latest if each.verdict == verdict), None)
        if result:
            return privacy.safe_reasons(result)
        return privacy.safe_sentences(verdict.reasons, verdict.evidence, 0)

    def _latest_verdict_on(self, incident: Incident) -> Verdict | None:
        """Return the latest verdict on an incident's segment that has the incident's status.

        It is not that of the latest window if, for example, the feed has stopped since.
        """
        if incident.is_recent or not self.overall:
            return None
        own = (each.verdict for each in self.latest if each.segment == incident.segment)
        if verdict := next((each for each in own if each.status == incident.kind), None):
            return verdict
        if incident.kind not in CALIBRATION_KINDS:
            return None
        span = Window(incident.opened, self.overall.verdict.window.end)
        verdicts = self.stored.verdicts.verdicts(span, incident.segment).get(incident.segment, [])
        return next((each for each in reversed(verdicts) if each.status == incident.kind), None)

    def _with_served_versions(self, assessment: Assessment) -> Assessment:
        """Name the model versions that are being served, and say if one has not been judged."""
        judged = list(self.overall.verdict.evidence.versions) if self.overall else []
        recent = self.stored.days.summary(self.stored.verdicts.recent_cutoff)
        if not (served := list(recent.versions) if recent and recent.versions else judged):
            return assessment
        first, *later = assessment.reasons
        if judged and (unjudged := [name for name in served if name not in judged]):
            sentence = (
                f"{describe_served(unjudged)}, but its outcomes are not mature yet, so the latest "
                f"verdict is about {join_names(judged, 3)}."
            )
        else:
            sentence = f"{describe_served(served)}."
        leading = next((each for each in self.incidents if each.id == assessment.incident), None)
        if leading and (old := leading.evidence.version) and old not in served:
            advice = (
                f"Review the decisions that were made with version {old}. It is no longer served, "
                "so the incident will close when the windows after it mature."
            )
            assessment = replace(assessment, advice=[advice])
        return replace(assessment, versions=served, reasons=[first, sentence, *later])

    def _with_segment_notes(self, assessment: Assessment) -> Assessment:
        """Add sentences on the segments that have open incidents or too little data to judge."""
        reasons, advice = list(assessment.reasons), list(assessment.advice)

        def list_segments_with(*kinds: str) -> str | None:
            affected = (i.segment for i in self.incidents if i.kind in kinds and i.segment != ALL)
            names = sorted({self.disclosure.safe_name(segment) for segment in affected})
            return join_names(names, 3) if names else None

        context = list(assessment.context)
        leading = {i.segment for i in self.incidents if i.id == assessment.incident}
        has_others = any(
            i.kind in CALIBRATION_KINDS and i.segment not in leading for i in self.incidents
        )
        if has_others and (segments := list_segments_with(*CALIBRATION_KINDS)):
            context.append(f"An incident is open in {segments}.")
        if segments := list_segments_with("no_data", "bad_data"):
            reasons.append(f"Data are missing or faulty in {segments}.")
            advice.append("Have the data checked where they are missing or faulty.")
        sparse_count = sum(result.verdict.status == "too_few_events" for result in self.latest[1:])
        if sparse_count and assessment.state != "too_few_events":
            reasons.append(
                f"There is too little data to judge {pluralise(sparse_count, 'segment')}."
            )
        if assessment.state in ("ok", "inconclusive"):
            context += self._describe_unsure_segments(is_ok=assessment.state == "ok")
        return replace(assessment, reasons=reasons, context=context, advice=advice)

    def _describe_unsure_segments(self, *, is_ok: bool) -> Iterator[str]:
        """Yield sentences on the segments that are worth watching or, if `is_ok`, inconclusive."""
        segments = (each for each in self.latest[1:] if not each.series.target)
        statuses = {result.segment: result.verdict.status for result in segments}
        watched = (name for name, status in statuses.items() if status == "watch")
        if names := sorted(set(map(self.disclosure.safe_name, watched))):
            yield f"There are signs of an error in {join_names(names, 3)}, which may be chance."
        if is_ok and (count := list(statuses.values()).count("inconclusive")):
            yield f"The result is inconclusive in {pluralise(count, 'segment')}."

    def _with_recalibration_advice(self, assessment: Assessment) -> Assessment:
        """Add the reasons and advice that concern the monitor's recalibrations.

        If a recalibration is on trial, awaits a decision, or has just gone live or been rolled
        back, advice about that recalibration replaces the general advice to recalibrate.
        """
        reasons, steps, activations = list(assessment.reasons), [], self.registry.activations
        if assumed := self.registry.assumed_on(date.max):
            assessment = replace(assessment, assumed_recalibration=assumed.number)
        if self.overall:
            window, number = self.overall.verdict.window, self.overall.recalibration
            if number and self.overall.is_assumed:
                # Some outputs show only the first reason, so the caveat must be part of it.
                first, *later = (each for each in reasons if each != assumption_note(number))
                caveat = f"Assuming that recalibration {number} is served"
                is_about_scores = assessment.state not in UNJUDGED_STATUSES
                reasons = [prefix_with_label(caveat, first) if is_about_scores else first, *later]
            elif number and not any(window.start < each.day < window.end for each in activations):
                reasons.insert(1, f"This is the model as corrected by recalibration {number}.")
            if activations and activations[-1].day > window.start:
                since, live, _ = activations[-1]
                name = f"recalibration {live.number}" if live else "the uncorrected model"
                steps.append(
                    f"Make sure that {name} is served from {format_day(since)}. This verdict does "
                    f"not cover it yet, because no whole {self.monitor.window} has been judged "
                    "since then."
                )
        if (candidate := self.registry.candidate) and candidate.evidence:
            what = "returns to the raw scores" if candidate.is_removal else "has passed its trial"
            warning = net_benefit_warning(candidate.evidence.at(self.monitor.chosen_thresholds))
            request = f"Decide on recalibration {candidate.number}, which {what}."
            steps.append(f"{request} {warning or ''}".rstrip())
        elif candidate:
            steps.append(f"Wait for recalibration {candidate.number}, which is on trial.")
        elif RECALIBRATE in assessment.advice and not steps:
            steps += self._why_no_candidate(assessment.since)
        assessment = _replace_recalibration_advice(replace(assessment, reasons=reasons), steps)
        if self.registry.advice and assessment.state in CALIBRATION_KINDS:
            return replace(assessment, advice=[self.registry.advice])
        if candidate and candidate.is_removal:
            return assessment
        if assumed and not (assessment.window and activations[-1].day > assessment.window.start):
            return replace(
                assessment, advice=[*assessment.advice, deployment_advice(assumed.number)]
            )
        return assessment

    def _why_no_candidate(self, since: date | None) -> list[str]:
        """Return the advice that replaces "recalibrate" if a recalibration has been ruled out."""
        note, latest = self.registry.note, self.registry.records[-1:]
        if (
            latest
            and latest[0].state == "rejected"
            and latest[0].decisions[-1].day >= (since or date.max)
        ):
            return [
                f"Consider retraining, because recalibration {latest[0].number} was rejected on "
                f"{format_day(latest[0].decisions[-1].day)}. Another is offered only if it does "
                "better."
            ]
        return [note] if note and self.monitor.recalibration.propose == "auto" else []

    def _with_discrimination_advice(self, assessment: Assessment) -> Assessment:
        """Add advice to reconsider the model if its recent AUC is not significantly above 0.5.

        This replaces the advice to recalibrate, since recalibration cannot improve discrimination.
        The advice is given only for binary models. It is not given if the scores look like the risk
        of the opposite outcome, which explains a low AUC.
        """
        family = self.monitor.family
        evidence = self.overall.verdict.evidence if self.overall else None
        is_reversed = isinstance(evidence, CalibrationEvidence) and evidence.reversed
        if is_reversed or not family.has_events or family.has_classes:
            return assessment
        if not (span := self._latest_span()):
            return assessment
        tally = self.timelines.pooled_tally(OVERALL, span)
        auc = family.pooled_discrimination(tally)
        # With few events, even a good model's AUC cannot be distinguished from 0.5.
        if not is_no_better_than_chance(auc) or tally.events.sum() < family.min_sample_size:
            return assessment
        bounds = (
            f", 95% interval {format_interval(auc, format_ratio)}" if auc.lower is not None else ""
        )
        step = (
            f"Ask whether the model is of use: since {format_day(span.start)} its discrimination "
            f"is not clearly better than chance (AUC {format_ratio(auc.value)}{bounds}), and a "
            "recalibration cannot repair that."
        )
        return _replace_recalibration_advice(assessment, [step])

    def _with_acknowledgements(self, assessment: Assessment) -> Assessment:
        """Add a sentence for each acknowledged incident that says who is dealing with it."""
        sentences = [
            describe_acknowledgement(
                i.acknowledged,
                f"{STATUS_LABELS[i.kind]} in {self.disclosure.name_in_sentence(i.segment)}",
            )
            for i in self.incidents
            if i.acknowledged
        ]
        return replace(assessment, reasons=[*assessment.reasons, *sentences])

    def _latest_span(self) -> Window | None:
        """Return the span of the latest usable windows, or None if there are none.

        Windows are added from the newest backwards until they hold enough data to chart. The charts
        should describe only the present situation, so the span never reaches back past:

        - The start of an open incident in the segment `all`.
        - The arrival of a new model version.
        - The latest day on which a recalibration went live or was rolled back.
        - The end of the reference.
        """
        family, verdict_store = self.monitor.family, self.stored.verdicts
        usable: list[Period] = []
        size = 0.0
        for period in self._usable_periods_newest_first():
            usable.append(period)
            if (size := size + family.tally_sample_size(period.tally)) >= family.chart_sample_size:
                break
        if not usable:
            return None
        last = usable[0].window
        preceding_start = window_of(usable[-1].start - DAY, self.monitor.window).start
        verdicts = verdict_store.verdicts(Window(preceding_start, last.end), ALL).get(ALL, [])
        changes = [each.since for each in self.incidents if each.segment == ALL]
        changes += [start for start, _ in version_arrivals(verdicts)]
        changes += [min(s.day, last.start) for s in self.registry.activations if s.day < last.end]
        if (reference := verdict_store.reference()) and not reference.is_empty:
            changes.append(reference.end)
        earliest = max((change for change in changes if change <= last.start), default=date.min)
        return Window(min(each.start for each in usable if each.start >= earliest), last.end)

    def _usable_periods_newest_first(self) -> Iterator[Period]:
        """Yield the judged, usable windows of the segment `all`, loading a few at a time."""
        judged_before = self.overall.verdict.window.end if self.overall else date.min
        windows = [
            item.window for item in self.timelines.windows_in(Window(date.min, judged_before))
        ]
        for end in range(len(windows), 0, -_WINDOWS_PER_READ):
            span = Window(windows[max(end - _WINDOWS_PER_READ, 0)].start, windows[end - 1].end)
            periods = reversed(self.timelines.periods(OVERALL, span))
            yield from (each for each in periods if each.is_usable)


def _replace_recalibration_advice(assessment: Assessment, steps: Sequence[str]) -> Assessment:
    """Return the assessment with its general advice to recalibrate replaced by `steps`.

    The `steps` go at the end of the advice. If there are none, the assessment is unchanged.
    """
    if not steps:
        return assessment
    return replace(assessment, advice=[*(s for s in assessment.advice if s != RECALIBRATE), *steps])
