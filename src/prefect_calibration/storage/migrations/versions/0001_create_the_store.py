"""Create the store."""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

revision = "0001"
down_revision = None

MOMENT = sa.DateTime().with_variant(mysql.DATETIME(fsp=6), "mysql", "mariadb")
BYTES = sa.LargeBinary().with_variant(mysql.LONGBLOB(), "mysql", "mariadb")
PROSE = sa.Text().with_variant(mysql.LONGTEXT(), "mysql", "mariadb")


def create(
    name: str, keys: dict[str, Any], required: dict[str, Any], optional: dict[str, Any]
) -> None:
    # MySQL commits each table as it is made, so a killed migration must be able to start again.
    if sa.inspect(op.get_bind()).has_table(name):
        return
    op.create_table(
        name,
        *(sa.Column(*column, primary_key=True, autoincrement=False) for column in keys.items()),
        *(sa.Column(*column, nullable=False) for column in required.items()),
        *(sa.Column(*column) for column in optional.items()),
        mysql_collate="utf8mb4_bin",
        mariadb_collate="utf8mb4_bin",
    )


def upgrade() -> None:
    create(
        "calibration_monitors",
        keys={"monitor": sa.String(100)},
        required={
            "fingerprint": sa.String(16),
            "data_fingerprint": sa.String(16),
            "updated_at": MOMENT,
        },
        optional={},
    )
    create(
        "calibration_settings",
        keys={"monitor": sa.String(100), "fingerprint": sa.String(16)},
        required={"data_fingerprint": sa.String(16), "settings": sa.JSON, "created_at": MOMENT},
        optional={
            "reference_start": sa.Date,
            "reference_end": sa.Date,
            "outcome_rows": sa.BigInteger,
            "outcome_rows_since": sa.Date,
        },
    )
    create(
        "calibration_runs",
        keys={"monitor": sa.String(100), "started_at": MOMENT, "run_id": sa.String(36)},
        required={
            "fingerprint": sa.String(16),
            "as_of": MOMENT,
            "state": sa.String(20),
            "notes": sa.JSON,
            "version": sa.String(50),
        },
        optional={"finished_at": MOMENT, "message": PROSE},
    )
    create(
        "calibration_readings",
        keys={
            "monitor": sa.String(100),
            "data_fingerprint": sa.String(16),
            "window_start": sa.Date,
            "revision": sa.Integer,
        },
        required={
            "window_end": sa.Date,
            "is_current": sa.Boolean,
            "created_at": MOMENT,
            "last_read_at": MOMENT,
            "profile": sa.JSON,
            "signature": sa.JSON,
        },
        optional={"features": sa.JSON},
    )
    create(
        "calibration_tallies",
        keys={
            "monitor": sa.String(100),
            "data_fingerprint": sa.String(16),
            "window_start": sa.Date,
            "revision": sa.Integer,
            "segment": sa.String(200),
        },
        required={
            "row_count": sa.BigInteger,
            "missing_outcomes": sa.BigInteger,
            "cells": BYTES,
            "panel": BYTES,
        },
        optional={"events": sa.BigInteger},
    )
    create(
        "calibration_metrics",
        keys={
            "monitor": sa.String(100),
            "data_fingerprint": sa.String(16),
            "window_start": sa.Date,
            "revision": sa.Integer,
            "segment": sa.String(200),
            "metric": sa.String(50),
        },
        required={"is_current": sa.Boolean},
        optional={
            "value": sa.Double,
            "se": sa.Double,
            "ci_lower": sa.Double,
            "ci_upper": sa.Double,
            "reason": PROSE,
        },
    )
    create(
        "calibration_checks",
        keys={"monitor": sa.String(100), "fingerprint": sa.String(16), "window_start": sa.Date},
        required={"revision": sa.Integer, "problems": sa.JSON, "suite": sa.JSON},
        optional={},
    )
    create(
        "calibration_reference_panels",
        keys={"monitor": sa.String(100), "fingerprint": sa.String(16), "segment": sa.String(200)},
        required={"row_count": sa.BigInteger, "panel": BYTES},
        optional={"events": sa.BigInteger},
    )
    create(
        "calibration_reference_metrics",
        keys={
            "monitor": sa.String(100),
            "fingerprint": sa.String(16),
            "segment": sa.String(200),
            "metric": sa.String(50),
        },
        required={},
        optional={
            "value": sa.Double,
            "se": sa.Double,
            "ci_lower": sa.Double,
            "ci_upper": sa.Double,
            "reason": PROSE,
        },
    )
    create(
        "calibration_verdicts",
        keys={
            "monitor": sa.String(100),
            "fingerprint": sa.String(16),
            "window_start": sa.Date,
            "segment": sa.String(200),
        },
        required={
            "window_end": sa.Date,
            "status": sa.String(20),
            "reasons": sa.JSON,
            "details": sa.JSON,
            "memory": sa.JSON,
        },
        optional={},
    )
    create(
        "calibration_corrected_panels",
        keys={
            "monitor": sa.String(100),
            "fingerprint": sa.String(16),
            "window_start": sa.Date,
            "segment": sa.String(200),
        },
        required={"panel": BYTES},
        optional={},
    )
    create(
        "calibration_corrected_metrics",
        keys={
            "monitor": sa.String(100),
            "fingerprint": sa.String(16),
            "window_start": sa.Date,
            "segment": sa.String(200),
            "metric": sa.String(50),
        },
        required={},
        optional={
            "value": sa.Double,
            "se": sa.Double,
            "ci_lower": sa.Double,
            "ci_upper": sa.Double,
            "reason": PROSE,
        },
    )
    create(
        "calibration_incidents",
        keys={
            "monitor": sa.String(100),
            "fingerprint": sa.String(16),
            "segment": sa.String(200),
            "kind": sa.String(20),
            "indicator": sa.String(60),
            "opened": sa.Date,
        },
        required={"since": sa.Date, "summary": PROSE, "details": sa.JSON},
        optional={"closed": sa.Date, "ending": PROSE},
    )
    create(
        "calibration_recalibrations",
        keys={"monitor": sa.String(100), "version": sa.Integer},
        required={
            "method": sa.String(30),
            "steps": sa.JSON,
            "fitted_step": sa.JSON,
            "fit_start": sa.Date,
            "fit_end": sa.Date,
            "row_count": sa.BigInteger,
            "subject": PROSE,
            "is_forced": sa.Boolean,
        },
        optional={"parent": sa.Integer, "events": sa.BigInteger, "incident": sa.Date},
    )
    create(
        "calibration_recalibration_changes",
        keys={"monitor": sa.String(100), "sequence": sa.Integer},
        required={
            "version": sa.Integer,
            "state": sa.String(20),
            "day": sa.Date,
            "reason": PROSE,
            "recorded_at": MOMENT,
        },
        optional={"actor": PROSE, "logged": sa.String(20), "evidence": sa.JSON},
    )
    create(
        "calibration_recalibration_progress",
        keys={"monitor": sa.String(100)},
        required={},
        optional={"examined": sa.Date, "note": PROSE},
    )
    create(
        "calibration_findings",
        keys={"monitor": sa.String(100), "sequence": sa.Integer},
        required={
            "topic": sa.String(300),
            "event": sa.String(20),
            "details": sa.JSON,
            "found_at": MOMENT,
            "is_muted": sa.Boolean,
        },
        optional={"alert_id": sa.String(36)},
    )
    create(
        "calibration_outbox",
        keys={"monitor": sa.String(100), "alert_id": sa.String(36)},
        required={"created_at": MOMENT},
        optional={"done_at": MOMENT},
    )
    create(
        "calibration_deliveries",
        keys={"monitor": sa.String(100), "alert_id": sa.String(36), "destination": sa.String(64)},
        required={"attempts": sa.Integer},
        optional={"sent_at": MOMENT, "last_error": PROSE},
    )
