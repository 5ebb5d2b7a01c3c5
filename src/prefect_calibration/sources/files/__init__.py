"""Files, for `measure` and as a source. DuckDB parses them, and we say what they mean."""
