"""Prefect tasks: one for each retry policy, transaction or artifact."""
