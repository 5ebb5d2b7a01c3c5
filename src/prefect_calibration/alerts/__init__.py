"""The wording of messages, and the destinations they go to."""
