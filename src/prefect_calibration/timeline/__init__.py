"""For each series, its days and windows as they were served, and the reference in force.

This package alone combines the stored tallies with maps, exclusions and model versions.
"""
