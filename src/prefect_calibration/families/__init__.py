"""The kinds of model. Each is one file, and is listed here."""

from prefect_calibration.errors import InputError
from prefect_calibration.families.base import Family
from prefect_calibration.families.binary import Binary
from prefect_calibration.families.multiclass import Multiclass
from prefect_calibration.families.rate import Rate
from prefect_calibration.families.regression import Regression
from prefect_calibration.families.scales import Scale

FAMILIES: dict[str, Family] = {
    family.name: family for family in (Binary(), Regression(), Rate(), Multiclass())
}
BY_SCALE = {scale.name: family for family in FAMILIES.values() for scale in family.scales.values()}


def scale_named(name: str) -> Scale:
    scales = {each.name: each for family in FAMILIES.values() for each in family.scales.values()}
    if name not in scales:
        raise InputError(f"scale: {name!r} is not one of {', '.join(scales)}.")
    return scales[name]
