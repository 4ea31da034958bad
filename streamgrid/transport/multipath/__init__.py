"""A bond: one stream of bytes between two processes, over every connection on every path."""
