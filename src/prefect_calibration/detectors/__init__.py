"""The detectors, which read a timeline, return evidence, and open and close incidents."""
