"""A temporary worker on another host, which is started and kept in touch with through ssh."""

GREETING = b"streamgrid is here, and speaks protocol "
"""The far end says this and a number, in every release. Its shell may print anything before."""
