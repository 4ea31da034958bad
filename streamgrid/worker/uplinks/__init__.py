"""A worker's uplinks: which can be used, where they are reached, and which carries control."""
