"""`measure`: the metrics of one sample that the caller holds, with nothing stored."""
