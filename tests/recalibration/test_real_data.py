import pytest

from benchmarks.recalibration_real import STREAMS, replay
from tests.real_data import real_data


@pytest.mark.long
@pytest.mark.parametrize("name", ["rodents", "rodents, by weight", "bank", "bikes"])
def test_recalibration_keeps_up_with_a_rolling_refit(name):
    found = replay(name, real_data(f"{STREAMS[name]['file']}.csv.gz").parent)
    assert found.monitor < 0.9 * found.raw
    assert found.share_of_rolling > 0.85
