"""Large keyed state: moves, checkpoints, memory and restores."""
