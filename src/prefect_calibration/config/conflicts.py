"""Settings that are each valid, and cannot be used together. Each check raises a `ValueError`."""

from collections.abc import Mapping, Sequence

from prefect_calibration.config.sections import Outcomes, Predictions, Tolerance
from prefect_calibration.families.base import Family


def check_ids(
    predictions: Predictions, outcomes: Outcomes, segments: Sequence[str], features: Sequence[str]
) -> None:
    ids, person = predictions.id, predictions.person
    if outcomes.is_set and not ids:
        raise ValueError("predictions.id is required to join predictions to their outcomes")
    if outcomes.id and len(outcomes.id) != len(ids):
        raise ValueError("outcomes.id must name as many columns as predictions.id")
    stored = {"segments": segments, "features": features}
    stored["predictions.version"] = [predictions.version] if predictions.version else []
    for key, columns in stored.items():
        if len(set(columns)) < len(columns):
            raise ValueError(f"{key}: a column is listed twice")
        if len(ids) == 1 and ids[0].lower() in map(str.lower, columns):
            raise ValueError(f"{key}: {ids[0]!r} is the id, and ids are never stored")
        if len(person) == 1 and person[0].lower() in map(str.lower, columns):
            raise ValueError(f"{key}: {person[0]!r} names people, who are never stored")


def check_challengers(predictions: Predictions, outcomes: Outcomes) -> None:
    outcome, rivals = outcomes.value, map(str.lower, predictions.challengers)
    if outcome and not outcomes.is_set and outcome.lower() in rivals:
        raise ValueError(
            f"predictions.challengers: {outcome!r} is the outcome. List only columns of scores"
        )
    if predictions.challengers and outcomes.followed_until:
        raise ValueError(
            "predictions.challengers cannot be combined with outcomes.followed_until. Compare "
            "them with `measure --challenger --follow-up`, or give each a monitor of its own"
        )


def check_count(predictions: Predictions, outcomes: Outcomes) -> None:
    if not predictions.count:
        return
    of_one_case = {
        "predictions.person": predictions.person,
        "outcomes.event": outcomes.event,
        "outcomes.followed_until": outcomes.followed_until,
        "outcomes.time": outcomes.time,
    }
    if key := _first_set(of_one_case):
        raise ValueError(
            f"predictions.count cannot be combined with {key}, which describes one case. "
            "Remove it, or use the rows before they are summed"
        )
    if not outcomes.value:
        raise ValueError("predictions.count needs outcomes.value, the number of events")


def check_kind(
    family: Family,
    predictions: Predictions,
    outcomes: Outcomes,
    tolerance: Tolerance,
    has_own_thresholds: bool,
) -> None:
    if family.has_classes != bool(predictions.classes):
        raise ValueError(
            "predictions.value: give each class's column, as in {low: p_low, high: p_high}"
            if family.has_classes
            else f"predictions.value: a {family.name} model has one column. For a risk of each "
            "class, set kind: multiclass"
        )
    has_classes, is_one_risk = family.has_classes, family.has_events and not family.has_classes
    unsuited = {
        "drift.tolerance.citl": tolerance.citl and family.level != "citl",
        "drift.tolerance.bias": tolerance.bias and family.level != "bias",
        "predictions.scale": predictions.scale not in family.scales,
        "predictions.exposure": predictions.exposure and not family.has_exposure,
        "predictions.version": predictions.version and has_classes,
        "predictions.challengers": predictions.challengers and has_classes,
        "predictions.weight": predictions.weight and has_classes,
        # A sum of amounts has lost the spread of its rows.
        "predictions.count": predictions.count and not is_one_risk,
        "predictions.repeats: highest": predictions.repeats == "highest" and has_classes,
        "outcomes.event": outcomes.event and not is_one_risk,
        # A policy without a row has no claims, but a price without a row is not 0.
        "outcomes.missing": outcomes.missing != "unknown"
        and not (is_one_risk or family.has_exposure),
        "outcomes.followed_until": outcomes.followed_until and not is_one_risk,
        "outcomes.within": outcomes.within and not is_one_risk,
        "decision_thresholds": has_own_thresholds and has_classes,
    }
    if key := _first_set(unsuited):
        raise ValueError(f"{key} does not apply to a {family.name} model. Remove it")


def _first_set(settings: Mapping[str, object]) -> str | None:
    return next(filter(settings.get, settings), None)
