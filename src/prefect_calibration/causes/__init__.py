"""Finds the rows that account for a fault: some values of one feature or segment column."""
