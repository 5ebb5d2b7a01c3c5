"""The quality gate, and the user's own suite: the only use of Great Expectations."""
