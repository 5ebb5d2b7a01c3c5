"""The detector of calibration faults, and the statistics on which it rests."""
