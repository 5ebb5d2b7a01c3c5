"""Labels, number formats, verdicts in sentences, and advice. All of it is plain text."""
