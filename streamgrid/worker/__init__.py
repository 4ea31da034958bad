"""The worker daemon. It runs no user code and carries no job's data: its runners do both."""
