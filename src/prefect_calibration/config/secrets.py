"""Turning a secret setting into its URL, at the moment it is used."""

from prefect_calibration.config.values import BlockName, Secret, substitute
from prefect_calibration.errors import InputError


def reveal(secret: Secret, key: str) -> str:
    """The URL behind the setting `key`. Never log it."""
    if isinstance(secret, BlockName):
        raise InputError(f"{key}: give a URL.")
    return substitute(secret.get_secret_value(), key)
