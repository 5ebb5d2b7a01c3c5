"""Where the tests find real data with R's values."""

import os
from pathlib import Path

import pytest

BUNDLED = Path(__file__).parent / "data"


def real_data(name):
    """A file of tests/data, or of the folder that CALIBRATION_TEST_DATA names."""
    if (BUNDLED / name).exists():
        return BUNDLED / name
    folder = os.environ.get("CALIBRATION_TEST_DATA")
    if not folder:
        pytest.skip("data that may not be redistributed; set CALIBRATION_TEST_DATA")
    return Path(folder) / name
