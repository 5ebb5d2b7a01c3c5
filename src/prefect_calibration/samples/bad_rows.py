"""Decides whether a sample's bad rows can safely be left out, and describes what is wrong."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefect_calibration.core.columns import as_numbers
from prefect_calibration.core.row_states import ROW_STATES, count_lost_outcomes, only_bad_rows
from prefect_calibration.core.series import MIN_GROUP_SIZE
from prefect_calibration.errors import InputError
from prefect_calibration.families.scales import MAX_AMOUNT, Scale
from prefect_calibration.samples.sample import Sample, SampleRows, count_labels, normalised_label
from prefect_calibration.text.left_out import (
    BAD_FOLLOW_UP_MESSAGES,
    BAD_SIZE_MESSAGES,
    EVENT_COUNT_REQUIREMENT,
    class_requirement,
)

_FIX_OR_REMOVE = "Correct or remove those rows."
_NOT_A_NUMBER = f"are not numbers, or are infinite or beyond 1e100. {_FIX_OR_REMOVE}"
_UNKNOWN_FOLLOW_UP_OUTCOME = (
    "are neither the event nor the mark of a censored row. Name competing events with competing; "
    "for labels other than 0/1, true/false or yes/no, set event."
)


@dataclass(frozen=True)
class BadRows:
    """Counts and describes the rows of a sample that the row rules found unusable.

    Attributes:
        sample: The columns as the user gave them.
        rows: All of the sample's rows, each with its state: usable, or why it is left out.
        names: The names by which messages refer to the outcome column and the prediction column.
        lines: Each row's line number in its file, or None if the rows have no line numbers.
    """

    sample: Sample
    rows: SampleRows
    names: tuple[str, str]
    lines: Sequence[int] | None

    @cached_property
    def counts(self) -> dict[str, int]:
        """The number of cases that are left out for each reason, such as `no_outcome`."""
        return self.rows.unusable

    @property
    def left_out(self) -> dict[str, int]:
        """The number of unusable cases by reason, not counting those that only lack an outcome."""
        return {reason: count for reason, count in self.counts.items() if reason != "no_outcome"}

    def check_limit(self, max_bad_rows: float) -> None:
        """Raise an `InputError` if no row is usable, or if omitting the bad rows could mislead.

        Omitting them could mislead if their share exceeds `max_bad_rows`. It could also bias the
        results if their outcomes are untypical, as when they hold more than their share of events.
        """
        rows, family = self.rows, self.sample.family
        if not self.left_out and rows.state.all():
            missing = f"{len(rows.state):,} are missing"
            raise InputError(f"{self.names[0]}: no row has an outcome ({missing}).")
        if not self.left_out:
            return
        limit = family.bad_row_limit("max_bad_rows", max_bad_rows)
        bad = sum(only_bad_rows(self.counts).values())
        excess = limit.check_share(bad, round(rows.counts.sum()))
        if rows.state.all():
            excess = excess or "No row is left."
        # A positive numeric outcome counts as an event. Each class is checked separately.
        events = [np.minimum(np.ceil(rows.outcome), rows.counts)]
        events = [1.0 * (rows.outcome == i) for i in range(len(self.sample.classes))] or events
        for event_counts in events:
            excess = excess or limit.check_bias(
                *count_lost_outcomes(rows.state, rows.counts, event_counts)
            )
        if excess:
            raise InputError(" ".join([*map(self._describe_state, self.left_out), excess]))

    def describe_problems(self) -> list[str]:
        """Return one message for each kind of bad row, naming the column and its problem."""
        return [
            "{}: some values {}".format(*self._column_and_problem(reason))
            for reason in self.left_out
        ]

    def _describe_state(self, reason: str) -> str:
        """Return a message that says how many rows are bad for a reason, and where the first is."""
        column, problem = self._column_and_problem(reason)
        indices = np.flatnonzero(self.rows.state == ROW_STATES.index(reason))
        location = (
            f"in row {indices[0] + 1:,}"
            if self.lines is None
            else f"on line {self.lines[int(indices[0])]}"
        )
        count = f"{len(indices):,} of {len(self.rows.state):,} values"
        return f"{column}: {count} {problem} The first is {location}."

    def _column_and_problem(self, reason: str) -> tuple[str, str]:
        """Return the name of the column at fault, and a phrase that says what is wrong with it.

        The phrase continues a sentence that starts with "some values", as in "are missing".

        Args:
            reason: The reason why the rows were left out, such as `no_score`.
        """
        sample, (outcomes, predictions) = self.sample, self.names
        if reason == "bad_outcome":
            return outcomes, self._describe_bad_outcomes()
        if reason == "no_score":
            lack = "lack a class's risk. Fill it in."
            return predictions, lack if sample.classes else f"are missing. {_FIX_OR_REMOVE}"
        if reason == "bad_score" and sample.classes:
            return (
                predictions,
                f"are not {sample.scale.requirement.replace('predictions.scale', 'scale')}.",
            )
        if reason == "bad_score":
            return predictions, describe_invalid_scores(sample.scores[0], sample.scale)
        if reason in BAD_FOLLOW_UP_MESSAGES:
            return "follow_up", f"are {BAD_FOLLOW_UP_MESSAGES[reason]}."
        column, text = BAD_SIZE_MESSAGES.get(
            reason, (" or ".join(sample.sizes), "0, and count for nothing")
        )
        return column, f"are {text}."

    def _describe_bad_outcomes(self) -> str:
        """Say why outcomes are invalid, in a phrase that completes "some values ..."."""
        sample = self.sample
        if sample.classes:
            return f"are not {class_requirement(sample.classes)}."
        if "count" in sample.sizes:
            return f"are not {EVENT_COUNT_REQUIREMENT}."
        if sample.follow_up:
            return _UNKNOWN_FOLLOW_UP_OUTCOME
        if sample.family.has_events:
            return _describe_unknown_labels(sample.outcomes, sample.event)
        outcomes = sample.family.outcome_range
        return f"are not {outcomes.requirement}." if outcomes.low == 0 else _NOT_A_NUMBER


def _describe_unknown_labels(column: NDArray[Any], event: object) -> str:
    """Say why binary outcomes are not recognised, in a phrase that completes "some values ...".

    For privacy, the phrase never quotes a label from the data that fewer than ten rows have.
    """
    labels = count_labels(column)
    if normalised_label(event) and normalised_label(event) not in dict(labels):
        common_labels = [repr(label[:40]) for label, count in labels if count >= MIN_GROUP_SIZE]
        label_list = (
            f", which are {' and '.join(common_labels)}"
            if len(common_labels) == len(labels) == 2
            else ""
        )
        return f"cannot be placed: the event {event!r} is not among the outcomes{label_list}."
    if len(labels) <= 2:
        return "are not 0/1, true/false or yes/no. Set event to the one that is the event."
    return (
        "have an unexpected label: a binary outcome has two values, but there are "
        f"{len(labels):,}. Leave unknown outcomes empty. For labels other than 0/1, true/false or "
        "yes/no, set event. If the outcome is a quantity, set kind to regression. If each row is "
        "a sum of cases, set count. If these are the predictions, swap the two."
    )


def describe_invalid_scores(column: NDArray[Any], scale: Scale) -> str:
    """Return a phrase that says why scores are invalid on their scale, and how to fix them.

    The phrase completes a sentence that starts with "some values". It may suggest another scale,
    such as `percent`, but the scale is never changed automatically.
    """
    scores = as_numbers(column)
    scores = scores[np.abs(scores) < MAX_AMOUNT]
    if scale.is_link_scale or scale.allows(scores).all():
        return _NOT_A_NUMBER
    low, high = scores.min(), scores.max()
    if scale.high > scale.unit:
        return f"are not {scale.requirement}."
    remedy = (
        "If they are log-odds, set scale to logit; if they are quantities, set kind to "
        "regression; if they are codes for a missing score, remove those rows."
    )
    if scale.name == "probability" and low >= 0 and high <= 100:
        remedy = "If they are percentages, set scale to percent."
    return (
        f"do not lie between {scale.low:g} and {scale.high:g}; the scores run from {low:.10g} to "
        f"{high:.10g}. {remedy}"
    )
