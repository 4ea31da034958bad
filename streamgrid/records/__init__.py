"""Records without I/O: batches, expressions, keys, windows and file formats."""
