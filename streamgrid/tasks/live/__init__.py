"""Live streams, which drop what is too old rather than fall behind."""
