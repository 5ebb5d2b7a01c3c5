"""From the stored windows to verdicts and incidents."""
