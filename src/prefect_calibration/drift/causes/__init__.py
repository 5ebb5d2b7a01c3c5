"""Which rows account for a fault: the values of one feature, or some segments of one column."""
