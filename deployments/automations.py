"""Have Prefect's server say what a monitor cannot: that it is silent, or that it is not heard.

python automations.py slack-webhook/on-call
"""

import argparse
from datetime import timedelta

from prefect import get_client
from prefect.automations import Automation, EventTrigger, Posture, SendNotification
from prefect.blocks.core import Block

CHECKED = "prefect-calibration.monitor.checked"
EVERY_MONITOR = {"prefect.resource.id": "prefect-calibration.monitor.*"}


def create_automations(block: str, silence: timedelta) -> None:
    """`block` is a notification block. `silence` must be longer than the time between runs."""
    block_id = Block.load(block)._block_document_id
    silent = EventTrigger(
        match=EVERY_MONITOR,
        after={CHECKED},
        expect={CHECKED},
        for_each={"prefect.resource.id"},
        posture=Posture.Proactive,
        within=silence,
    )
    unheard = EventTrigger(match=EVERY_MONITOR, expect={"prefect-calibration.alert.undelivered"})
    for name, trigger, body in (
        (
            "A calibration monitor is silent",
            silent,
            "{{ labels.prefect.resource.id }} has not completed a run. Look at its latest "
            "runs, and check that its worker or `serve` process is up.",
        ),
        (
            "A calibration alert was not delivered",
            unheard,
            "{{ event.resource.name }} has an alert that did not get through. "
            "`prefect-calibration status` says why.",
        ),
    ):
        action = SendNotification(block_document_id=block_id, subject=name, body=body)
        with get_client(sync_client=True) as client:
            earlier = client.read_automations_by_name(name)
            Automation(name=name, trigger=trigger, actions=[action]).create()
            # Two of a kind would say everything twice.
            for automation in earlier:
                client.delete_automation(automation.id)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Make or replace the two automations.")
    parser.add_argument("block", help="a notification block, such as slack-webhook/on-call")
    parser.add_argument("--hours", type=float, default=26, help="the longest silence (26)")
    given = parser.parse_args()
    try:
        create_automations(given.block, timedelta(hours=given.hours))
    except ValueError as error:
        parser.error(str(error))
