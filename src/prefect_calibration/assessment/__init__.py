"""Concludes how a monitor is and what to do about it, once for every output."""
