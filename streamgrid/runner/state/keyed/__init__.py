"""Keyed state: what has changed in it, and how that gets to a checkpoint or to a successor.

Invariant: every value in a table is immutable, and the table's watchers hear of each change before
it is made. So a table can be read in slices while its task runs on. A copy that was read in that
way is exact once it has been given all that changed since the reading began.
"""
