"""Reaching Prefect's server: the user's where one is configured, or else a temporary one."""
