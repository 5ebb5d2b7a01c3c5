"""The quality gate, and the only importer of Great Expectations."""
