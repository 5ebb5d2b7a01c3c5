"""The alarm rule: a pure function from tallies to verdicts and incidents."""
