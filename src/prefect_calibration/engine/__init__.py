"""One run: plan, read, check, judge, recalibrate, deliver. It knows nothing of Prefect."""
