"""From the source to stored windows: which to read, and whether to take what was read."""
