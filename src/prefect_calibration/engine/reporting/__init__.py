"""From the store to a report, and from many stores to an overview."""
