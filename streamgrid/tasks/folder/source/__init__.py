"""The party that lists a folder, sends what is wanted, and may then remove it."""
