"""Live streams: their delay on a good link, and their lag on a bad one."""
