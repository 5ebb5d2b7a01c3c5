"""SQL and files to tallies. Nothing here writes."""
