"""Watch a risk model's calibration, alert when it drifts, and recalibrate it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prefect_calibration.blocks import CalibrationMonitor
    from prefect_calibration.config import Monitor
    from prefect_calibration.core.panel import Panel
    from prefect_calibration.engine.backtest import backtest
    from prefect_calibration.registry.recalibration import Recalibration
    from prefect_calibration.results.store import Store
    from prefect_calibration.samples.measure import measure

__all__ = [
    "CalibrationMonitor",
    "Monitor",
    "Panel",
    "Recalibration",
    "Store",
    "backtest",
    "measure",
]

# Each name is imported on first use, so that `measure` does not wait for Prefect or SQLAlchemy.
_MODULES = {
    "CalibrationMonitor": "blocks",
    "Monitor": "config",
    "Panel": "core.panel",
    "Recalibration": "registry.recalibration",
    "Store": "results.store",
    "backtest": "engine.backtest",
    "measure": "samples.measure",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
