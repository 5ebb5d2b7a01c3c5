"""Windows, errors, and the records that the layers pass."""
