"""The Prefect block that holds a monitor's settings."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from prefect_calibration.server.client import disable_telemetry

# Prefect itself imports this module as a plugin, and its settings must then be left alone.
if "prefect" not in sys.modules:
    disable_telemetry()

from prefect.blocks.core import Block
from pydantic import ConfigDict, Field, field_validator

from prefect_calibration.server.blocks import MONITOR_BLOCK_TYPE

if TYPE_CHECKING:
    from prefect_calibration.config import Monitor


class CalibrationMonitor(Block):
    """Holds the settings of a calibration monitor, so that it needs no file.

    Every command and flow takes `calibration-monitor/NAME` in place of a monitor file's path.

    Attributes:
        settings: The YAML that a monitor file would hold. It must not contain a password or token.

    Examples:
        >>> settings = open("monitor.yml").read()
        >>> CalibrationMonitor(settings=settings).to_monitor()
        <Monitor 'readmission': binary, by week>
    """

    # An error must not repeat the settings, because it may be about a password in them.
    model_config = ConfigDict(hide_input_in_errors=True)
    _block_type_name = "Calibration Monitor"
    _block_type_slug = MONITOR_BLOCK_TYPE
    _description = (
        "The settings of a monitor that checks whether a model's predicted risks match what "
        "happens. Every prefect-calibration command and flow takes calibration-monitor/NAME."
    )
    _code_example = (
        "```python\nfrom prefect_calibration.flows import monitor_calibration\n\n"
        'monitor_calibration("calibration-monitor/BLOCK_NAME")\n```'
    )

    settings: str = Field(
        title="Settings",
        description="The YAML that a monitor file would hold. Do not type a password or token "
        "here. Keep it in a Secret block and write {block: secret/NAME}, or name an environment "
        "variable of the worker, as in ${NAME}.",
    )

    @field_validator("settings")
    @classmethod
    def _valid_yaml_without_secrets(cls, settings: str) -> str:
        # This import is slow, and every Prefect process loads this module.
        from prefect_calibration.config.file import parse_public_settings

        parse_public_settings(settings.encode())
        return settings

    def to_monitor(self) -> "Monitor":
        """Check the settings as those of a monitor file are checked, and return the monitor.

        Raises:
            InputError: If a setting is unknown, missing or invalid.
        """
        from prefect_calibration.config import Monitor
        from prefect_calibration.config.file import parse_public_settings
        from prefect_calibration.config.locations import Document, with_bases

        location = Path(MONITOR_BLOCK_TYPE, self._block_document_name or "unsaved")
        document = Document(location, parse_public_settings(self.settings.encode()))
        return Monitor.from_documents(with_bases(document))
