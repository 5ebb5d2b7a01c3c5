"""Records a monitor's recalibrations, and which one was live on each day.

Records and decisions are only ever added, never removed. The module also converts a tally between
raw and served scores, using the recalibration that was live on each of its days.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from itertools import takewhile
from typing import Any, Literal, NamedTuple, Self, cast
from warnings import warn

import numpy as np

from prefect_calibration.core.decisions import (
    Decision,
    LoggedScores,
    RecalibrationState,
    TrialResult,
)
from prefect_calibration.core.display import render_html
from prefect_calibration.core.serialization import to_plain
from prefect_calibration.core.series import printable_text
from prefect_calibration.core.tally import Tally
from prefect_calibration.core.windows import Window, span_json
from prefect_calibration.errors import InputError
from prefect_calibration.families.base import Family
from prefect_calibration.registry.recalibration import Recalibration
from prefect_calibration.stats.classes import class_names_in
from prefect_calibration.stats.logistic import RecalibrationStep

RecalibrationMethod = Literal["removal", "offsets", "intercept", "intercept_and_slope", "cubic"]
"""The form of a recalibration, from the simplest to the most flexible.

A `removal` returns to the raw scores, and `offsets` changes the scores of some groups only.
"""


@dataclass(frozen=True)
class RecalibrationRecord:
    """Describes one fitted recalibration, and every decision that has been made about it.

    The coefficients never change after the fit. `Store.recalibrations()` returns a registry of
    these records.

    Attributes:
        number: The recalibration's number. A monitor numbers its recalibrations from 1.
        method: The form of the correction: `intercept`, `intercept_and_slope`, `cubic`, `offsets`
            if it changes only some groups, or `removal` if it returns to the raw scores.
        map: The complete function from raw scores to corrected scores.
        update: The step that the fit added to the recalibration that it started from, if any.
        parent: The number of the recalibration that was live at the time of the fit, or None.
        fitted_on: The span of days whose rows were used for the fit.
        rows: The number of rows used for the fit.
        events: The number of events among those rows, or None if the kind of model has no event
            count.
        subject: A phrase that names the kind of model and the score column that is corrected, such
            as "the binary scores in 'risk'".
        incident: Identifies the incident that prompted the fit, by the first day of the window in
            which it opened. It is None if no incident prompted the fit.
        is_forced: Whether a person proposed the recalibration with `--force`, which skips the
            safety checks that could have declined it.
        decisions: Every change of the recalibration's state, oldest first.
        model: The model version whose scores are corrected. It is None if the monitor has no model
            versions, or if the version is not yet known.
    """

    number: int
    method: RecalibrationMethod
    map: Recalibration
    update: RecalibrationStep
    parent: int | None
    fitted_on: Window
    rows: int
    events: int | None
    subject: str
    incident: date | None
    is_forced: bool = False
    decisions: tuple[Decision, ...] = ()
    model: str | None = None

    def __repr__(self) -> str:
        return f"<RecalibrationRecord {self.number}: {self.method}, {self.state}>"

    @property
    def state(self) -> RecalibrationState:
        """The recalibration's current state, as set by the latest decision.

        The state is `shadow` during the trial, `ready` while approval is awaited, and `active`
        while the recalibration is live. It is `rejected` if the candidate failed its trial or was
        dropped before approval, and `retired` if the recalibration was once live but no longer is.
        """
        return cast(RecalibrationState, self.decisions[-1].kind)

    @property
    def reason(self) -> str:
        """The sentences that explain why the recalibration is in its current state."""
        return self.decisions[-1].reason

    @property
    def is_removal(self) -> bool:
        """Whether approving this record returns to the raw scores."""
        return self.method == "removal"

    @property
    def first_offered_as(self) -> int:
        """The number of the first in a chain of candidates that this one superseded, or its own."""
        return int(self.decisions[0].details.get("first_offered_as", self.number))

    @property
    def topic(self) -> str:
        """The topic of the findings about this recalibration and those that it superseded."""
        return f"recalibration {self.first_offered_as}"

    @property
    def superseded_by(self) -> int | None:
        """The number of the better candidate that replaced this one before approval, or None."""
        number: int | None = self.decisions[-1].details.get("superseded_by")
        return number

    @property
    def was_declined(self) -> bool:
        """Whether a person has rejected this candidate."""
        return bool(self.decisions[-1].details.get("is_declined"))

    @property
    def evidence(self) -> TrialResult | None:
        """The result of the recalibration's trial, or None if no trial has finished."""
        return next((decision.evidence for decision in self.decisions if decision.evidence), None)

    @property
    def approval(self) -> Decision | None:
        """The decision that first made the recalibration live, or None if it was never live."""
        return next((decision for decision in self.decisions if decision.kind == "active"), None)

    @property
    def own_span(self) -> Window:
        """The span from the first day of the fitting data to the end of the trial.

        Without a finished trial, the span equals `fitted_on`. While the recalibration is live, the
        monitor uses this span as its reference, and compares later windows with it.
        """
        last = self.evidence.span if self.evidence else self.fitted_on
        return Window(self.fitted_on.start, last.end)

    @property
    def live(self) -> list[tuple[date, date | None]]:
        """The periods in which the recalibration was live, as (start, end) pairs of days.

        The end is the first day on which it was no longer live, or None if it is still live.
        """
        starts = [decision.day for decision in self.decisions if decision.kind == "active"]
        ends = [decision.day for decision in self.decisions if decision.kind == "retired"]
        periods = zip(starts, [*ends, None], strict=False)
        return [(start, end) for start, end in periods if start != end]

    def to_dict(self) -> dict[str, Any]:
        """Return the record as JSON-compatible data, as `recalibration list --json` prints it."""
        approval, evidence = self.approval, self.evidence
        omitted = {"tables": True, "segments": True, "classes": {"__all__": {"tables"}}}
        trial = to_plain(evidence, {"before": omitted, "after": omitted}) if evidence else {}
        return {
            "version": self.number,
            "state": self.state,
            "method": self.method,
            "reason": self.reason,
            "parent": self.parent,
            "superseded_by": self.superseded_by,
            "model_version": self.model,
            "incident": self.incident and str(self.incident),
            "map": self.map.to_dict(),
            "update": self.update.to_dict(),
            "fitted_on": {**span_json(self.fitted_on), "rows": self.rows, "events": self.events},
            "evidence": evidence and {**trial, "span": span_json(evidence.span)},
            "approval": approval and ("auto" if approval.is_automatic else "manual"),
            "approved_by": approval and approval.person,
            "approved_at": approval and _state_change_json(approval)["recorded_at"],
            "live": [{"from": str(start), "before": end and str(end)} for start, end in self.live],
            "changes": [_state_change_json(decision) for decision in self.decisions],
        }


def _state_change_json(decision: Decision) -> dict[str, Any]:
    """Return a decision as JSON-compatible data, for the `changes` list of a record."""
    plain = to_plain(decision, {"kind", "version", "evidence", "details"})
    return {"state": decision.kind, **plain, "actor": decision.person, "note": decision.note}


class Activation(NamedTuple):
    """Records that a different recalibration, or none, is live from a given day.

    Attributes:
        day: The first day on which the change applies.
        recalibration: The recalibration that goes live, or None if raw scores are served again.
        logged: Whether the source holds `raw` or `corrected` scores while the recalibration is
            live. It is None if no recalibration goes live.
    """

    day: date
    recalibration: RecalibrationRecord | None
    logged: LoggedScores | None


@dataclass(frozen=True)
class Registry:
    """Holds a monitor's recalibrations and the decisions about them.

    A registry is immutable, so the methods that change it return a new one. Index it by a
    recalibration's number, which starts at 1.

    Attributes:
        scale: The scale of the monitor's scores, such as `probability` or `percent`.
        records: Every recalibration, oldest first.
        decisions: The decisions about all recalibrations, in the order in which they were made.
        last_examined: The first day of the latest window for which the monitor has decided whether
            to recalibrate, or None if there is none yet.
        note: A message for users that says why no candidate was proposed, or what the next fit or
            trial is waiting for.
        classes: The (label, column) pair of each class of a multiclass model.
        advice: What the user must do instead of following the usual advice, if `note` reports a
            fault in how the scores are served or logged.
    """

    scale: str = "probability"
    records: list[RecalibrationRecord] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    last_examined: date | None = None
    note: str | None = None
    classes: tuple[tuple[str, str], ...] = ()
    advice: str | None = None

    def __repr__(self) -> str:
        active, candidate = self.active, self.candidate
        live = f"number {active.number} is live" if active else "none is live"
        parts = [f"{len(self.records)} in all", live]
        if candidate:
            parts.append(f"number {candidate.number} is {candidate.state}")
        return f"<Registry of recalibrations: {', '.join(parts)}>"

    def _repr_html_(self) -> str:
        return render_html("registry_html", self)

    def __getitem__(self, number: int) -> RecalibrationRecord:
        return self.records[number - 1]

    def with_decisions(self, *decisions: Decision) -> Self:
        """Return a copy of the registry with the given decisions appended."""
        records = []
        for record in self.records:
            new_decisions = (each for each in decisions if each.version == record.number)
            records.append(replace(record, decisions=(*record.decisions, *new_decisions)))
        return replace(self, records=records, decisions=[*self.decisions, *decisions])

    def as_of(self, day: date | None) -> Self:
        """Return the registry as it stood on `day`, or unchanged if `day` is None.

        The result omits the decisions that were made, and the recalibrations that were fitted,
        after `day`.
        """
        decisions = list(takewhile(lambda item: item.day <= (day or date.max), self.decisions))
        if len(decisions) == len(self.decisions):
            return self
        count = max((item.version or 0 for item in decisions), default=0)
        records = [replace(item, decisions=()) for item in self.records[:count]]
        return type(self)(self.scale, records, classes=self.classes).with_decisions(*decisions)

    def with_note(self, note: str | None, advice: str | None = None) -> Self:
        """Return a copy of the registry with its `note` and `advice` replaced."""
        return replace(self, note=note, advice=advice)

    @property
    def active(self) -> RecalibrationRecord | None:
        """The live recalibration, or None if raw scores are served."""
        return next((record for record in self.records if record.state == "active"), None)

    @property
    def candidate(self) -> RecalibrationRecord | None:
        """The recalibration that is on trial or awaiting approval. There is at most one."""
        return next((each for each in self.records if each.state in ("shadow", "ready")), None)

    @property
    def activations(self) -> list[Activation]:
        """The history of which recalibration was live, with one entry for each switch.

        The oldest switch comes first. Of several switches on one day, only the last is included.
        """
        by_day = {}
        for decision in self.decisions:
            if decision.kind == "active":
                by_day[decision.day] = Activation(
                    decision.day, self[decision.version or 0], decision.logged
                )
            elif decision.kind == "retired":
                by_day[decision.day] = Activation(decision.day, None, None)
        return _without_repeats(by_day.values())

    def activations_for(self, model: str | None) -> list[Activation]:
        """Return the history of which recalibration was live for one model version, oldest first.

        Each entry is a switch to another recalibration, or to none. A recalibration that corrects a
        different model version counts as none.
        """
        return _without_repeats(
            activation
            if activation.recalibration and activation.recalibration.model == model
            else Activation(activation.day, None, None)
            for activation in self.activations
        )

    def live_on(self, day: date) -> RecalibrationRecord | None:
        """Return the recalibration that was live on a day, or None."""
        return next((s.recalibration for s in reversed(self.activations) if s.day <= day), None)

    def assumed_on(self, day: date) -> RecalibrationRecord | None:
        """Return the recalibration that was live on a day, if the source then logged raw scores.

        The monitor applies such a recalibration itself, and cannot see whether anyone serves it.
        """
        latest = next((each for each in reversed(self.activations) if each.day <= day), None)
        return latest.recalibration if latest and latest.logged == "raw" else None

    def active_map(self, on: date | None = None) -> Recalibration:
        """Return the function of the recalibration that was live on the day `on` (by default, now).

        If none was live, the result is the identity function.
        """
        record = self.live_on(on or date.max)
        return record.map if record else Recalibration((), self.scale, None, self.classes)


def _without_repeats(activations: Iterable[Activation]) -> list[Activation]:
    """Drop each activation whose recalibration and `logged` equal those of the one before it."""
    changes = [Activation(date.min, None, None)]
    for activation in activations:
        if (
            activation.recalibration is not changes[-1].recalibration
            or activation.logged != changes[-1].logged
        ):
            changes.append(activation)
    return changes[1:]


def recalibration_for_version(
    registry: Registry, column: str | None, on: date | None, version: str | None
) -> Recalibration:
    """Return the recalibration function to apply to the scores of one model version.

    The result is the identity function if no recalibration is live, or if the live one corrects a
    different model version.

    Args:
        column: The monitor's `predictions.version` column, or None if it has no model versions.
        on: The day of interest, or None for the present.
        version: The model version whose scores are to be corrected. If the monitor has model
            versions, omitting it is an error while a recalibration is live, and gives a warning
            otherwise.

    Raises:
        InputError: If `version` is given but `column` is not, if a required `version` is missing,
            or if it is not yet known which model version the live recalibration corrects.
    """
    live = registry.live_on(on or date.max)
    if version is not None and not column:
        raise InputError(
            "version: the monitor cannot tell model versions apart. Set predictions.version."
        )
    if column and version is None:
        remedy = f"Pass the value that you write to {column!r}, as in active_map(version='v2')."
        if live:
            raise InputError(
                f"version: the live recalibration corrects only model version {live.model}. "
                f"{remedy}"
            )
        warn(
            f"Without a version, this call will fail once a recalibration is live. {remedy}",
            stacklevel=3,
        )
    if column and live and live.model is None:
        raise InputError(
            "version: it is not known yet which model version the live recalibration corrects, "
            "because predictions.version was set after it was fitted. Run the monitor first."
        )
    if column and live and live.model != printable_text(str(version)):
        return Recalibration(scale=registry.scale, classes=registry.classes)
    return registry.active_map(on)


def to_served_scores(family: Family, activations: Sequence[Activation], tally: Tally) -> Tally:
    """Convert a tally of the source's scores into a tally of the scores that were served.

    On days when a recalibration was live and the source logged raw scores, that recalibration is
    applied. The other days are unchanged.
    """
    if not needs_correction(activations, tally):
        return tally
    return Tally.sum(
        live.applied_to(family, cells) if live else cells
        for cells, live in _split_by_recalibration(activations, tally, "raw")
    )


def needs_correction(activations: Sequence[Activation], tally: Tally) -> bool:
    """Return whether the monitor must apply a recalibration to any of the tally's days.

    This is so if, on any of those days, a recalibration was live and the source logged raw scores.
    """
    return bool(activations) and any(
        live for _, live in _split_by_recalibration(activations, tally, "raw")
    )


def to_raw_scores(family: Family, activations: Sequence[Activation], tally: Tally) -> Tally:
    """Convert a tally of the source's scores into a tally of the model's raw scores.

    Days on which the source logged raw scores are unchanged. On days when it logged corrected
    scores, the inverse of that day's recalibration is applied. Such days are dropped if the tally
    lacks what the inverse needs: the risks of the other classes, or the groups that have offsets.
    """
    if not any(activation.logged == "corrected" for activation in activations):
        return tally
    return Tally.sum(
        live.undone_in(family, cells) if live else cells
        for cells, live in _split_by_recalibration(activations, tally, "corrected")
        if not (live and live.classes) or class_names_in(cells)
        if not live or cells.groups.keys() >= set(live.columns)
    )


def _split_by_recalibration(
    activations: Sequence[Activation], tally: Tally, logged: LoggedScores
) -> Iterator[tuple[Tally, Recalibration | None]]:
    """Split a tally into parts, at the days on which the live recalibration changed.

    Args:
        logged: `raw` to get the recalibrations that have yet to be applied to the source's scores,
            or `corrected` to get those that have already been applied.

    Yields:
        Each part's cells, and the recalibration that was live during it. The recalibration is None
        if none was live, or if `logged` does not select it.
    """
    recalibrations = [
        None,
        *(
            s.recalibration.map if s.recalibration and s.logged == logged else None
            for s in activations
        ),
    ]
    period_index = np.searchsorted(
        [activation.day.toordinal() for activation in activations], tally.day, "right"
    )
    for index in np.unique(period_index):
        yield tally[period_index == index], recalibrations[index]
