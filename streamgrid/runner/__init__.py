"""The process in which one job's tasks run on one worker."""
