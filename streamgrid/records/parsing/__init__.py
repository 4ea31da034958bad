"""Text to fields. A parser takes one text and returns a dict, or raises ValueError."""
