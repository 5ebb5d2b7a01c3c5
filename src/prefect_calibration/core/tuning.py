"""The constants of the alarm rules, in one place.

The defaults meet the false-alarm budget in the studies of docs/studies.md. If you change one, run
its study again. Limits on time and memory, and the settings that users choose, are not here.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    """The thresholds and weights that decide when an incident opens and closes."""

    # The false-alarm budget of the calibration test

    term_shares: tuple[float, ...] = (0.42, 0.3, 0.25, 0.03)
    """The shares of the level, slope, quadratic and cubic terms. The first two move most often."""
    look_back_overlap: float = 6.0
    """A check of a look-back of L windows may spend (L + 2) / (this x checks a year) of the budget,
    because the checks of a longer look-back overlap more. Set by simulation."""
    long_look_back_years: float = 8 / 52
    """A look-back of at least this length is long. Small monitors rely on long look-backs."""
    long_look_back_shares: tuple[float, ...] = (2, 1, 1, 1)
    """The factors on each term's share in a long look-back. Set by simulation."""
    long_look_back_discounts: tuple[float, ...] = (1, 1, 0.93, 1)
    """The factors on each term's critical value for a change over a long look-back. A reference
    measures a bend poorly, and the distance from perfect calibration must still reach the full
    value. Set by simulation."""
    reference_test_share: float = 0.15
    """The share of the one test of the reference against perfect calibration."""
    seasonal_reference_share: float = 0.4
    """The share that is spent under a reference of a year or more. The rest is kept for errors in
    its seasonal pattern. Set by simulation."""
    watch_fraction: float = 0.8
    """The fraction of the critical value at which a window gets the status `watch`."""
    min_information: float = 8.0
    """About this many expected events, or rows of a regression, are needed for the status `ok`."""
    min_information_for_curve: float = 25.0
    """About this many expected events are needed to test slope and shape against stated risks."""

    # Day shocks and overdispersion

    calm_degrees_of_freedom: int = 10
    """The extra degrees of freedom of a reference without day shocks, whose variance is known.
    Without them, a model that scores once a month would have three and detect nothing."""
    min_degrees_of_freedom: int = 10
    """The minimum for a reference that has shocks and that many days."""
    stated_degrees_of_freedom: int = 25
    """Those assumed where no reference shows how much days vary."""
    autocorrelation_onset: float = 0.25
    """The autocorrelation score above which the level's variance is inflated. Set by simulation."""
    autocorrelation_inflation: float = 1.5
    """The most that is added to that variance, as a multiple of it. It is reached at a score of one
    more than the onset. Set by simulation."""
    overdispersion_prior_windows: tuple[int, ...] = (2, 12, 12, 12)
    """For each term, the reference's estimate of the variance weighs as much as this many
    windows."""
    overdispersion_knee: float = 1.15
    """The level's overdispersion above this counts three times, since shocks that show between
    windows tend to outlast them. Set by simulation."""
    max_overdispersion: float = 3.0
    """The most by which later windows may multiply a variance."""

    # Seasons

    season_length_scale: float = 0.25
    """The fraction of a year over which the correlation of two weeks falls to 1/e."""
    season_log_likelihood_gain: float = 0.5
    """The gain at which a seasonal pattern is accepted. Chance gives it about one time in six,
    which costs little, because the pattern's error is carried into every test."""
    season_max_overlap_days: int = 120
    """No seasons are fitted if repeated scores share their outcomes for longer than this."""

    # Opening, closing and attributing calibration incidents

    miscalibration_wait_windows: int = 4
    """A fault that may yet prove to be drift is left to that test for this many windows in a
    row."""
    recovery_fall_errors: float = 4.0
    """A fault has ended if it is under half the tolerance, and this many standard errors below its
    peak."""
    recovery_margin_errors: float = 3.0
    """It has also ended if it lies this many standard errors inside the tolerance for four
    windows."""
    attribution_errors: float = 3.0
    """The standard errors needed in each comparison that attributes a fault to a segment."""
    worsening_errors: float = 3.5
    """The standard errors by which an acknowledged fault must grow to be raised again."""

    # Ranking

    ranking_kept: float = 2 / 3
    """The fraction of the reference's AUC - 0.5 that a model must keep."""
    ranking_min_lead: float = 0.05
    """A reference whose AUC - 0.5 is below this has too little to lose, and is not tested."""
    ranking_share: float = 0.1
    """The share of the budget, which only a model that has lost exactly a third would spend."""
    ranking_max_newly_treated: float = 0.05
    """A window is skipped if a larger share of its rows is newly left out as treated. The remaining
    rows are then more alike than the reference's, and harder to rank."""
    ranking_notable_drop: float = 0.02
    """A calibration incident does not mention a smaller fall in the AUC or the correlation."""

    # Stops, bad data and model versions

    min_missed_rows: int = 20
    """A feed or a model version has stopped only if this many expected rows are absent."""
    max_off_seasons: int = 3
    """More gaps than this in a year are the rhythm of scoring, and not off-seasons."""
    failed_windows: int = 2
    """This many failed windows, with no good one between them, open an incident."""
    usual_volume_days: int = 56
    """The number of earlier days that show how many rows each weekday usually has."""
    low_volume_days: int = 3
    """This many days of low volume open an incident. Two could be a public holiday."""
    straggler_share: float = 0.05
    """A model version with less than this fraction of its usual rows is no longer in use."""

    # Shifts

    shift_errors: float = 2.5
    """The standard errors by which the PSI must clear its limits."""
    shift_invalid_share: float = 0.05
    """The share of a feature's values that must be newly missing or out of range."""
    shift_invalid_factor: float = 2.0
    """That share is counted above this multiple of the largest share in the reference."""
    shift_segment_factor: float = 1.5
    """A shift is attributed to a segment whose PSI is this many times that of all rows."""

    # Early warnings

    early_share: float = 0.7
    """Their separate budget, as a share of `drift.false_alarms_per_year`."""
    early_tests_a_year: int = 75
    """The independent tests to which a year of daily checks of one look-back amounts. Set by
    simulation, with six look-backs and with twelve."""
    early_shortfall_errors: float = 3.0
    """The standard errors by which newer predictions must lack more events than older ones, since a
    slow feed would hold back the events of both."""
    early_withdrawal_errors: float = 1.5
    """A warning is withdrawn when its evidence falls below this many standard errors."""
    early_min_events: int = 50
    """The dated events that the reference needs."""


TUNING = Tuning()
