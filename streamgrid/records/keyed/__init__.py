"""State by key: the tables that hold it, and timers. No I/O."""
