"""Bytes to records and back. Each coder keeps all that it knows in a dict, a stored format."""
