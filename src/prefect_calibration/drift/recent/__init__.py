"""Faults that show before outcomes are mature, as a pure function of the stored days."""
