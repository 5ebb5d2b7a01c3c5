"""What is known of the days that are not yet mature, in sentences."""

from prefect_calibration.core.days import Recent
from prefect_calibration.core.windows import Window
from prefect_calibration.text.figures import counted, day, days, people


def so_far(recent: Recent) -> list[str]:
    """Nothing where every complete day is mature."""
    if not recent.days:
        return []
    whole, span = recent.segments[0], days(Window(recent.start, recent.before))
    faulty = f", of which {people(whole.bad_rows)} are bad" if whole.bad_rows else ""
    said = [f"Not yet mature: {span}, with {people(whole.rows)} predictions{faulty}."]
    if recent.last_prediction and not recent.days[-1].rows:
        said.append(f"The latest is from {day(recent.last_prediction)}.")
    if recent.delay_days:
        said.append(f"Rows are taken to be loaded {counted(recent.delay_days, 'day')} late.")
    if whole.psi is not None:
        said.append(
            f"The latest week's scores have a PSI of {whole.psi:.2f} against the reference."
        )
    if whole.events is not None and whole.events_due is not None:
        seen = people(round(whole.events))
        said.append(
            f"There have been {seen} events so far, where {whole.events_due:,.0f} were due."
        )
    return said
