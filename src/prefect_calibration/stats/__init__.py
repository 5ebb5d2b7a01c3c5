"""Statistics on weighted tallies, in NumPy and SciPy alone."""
