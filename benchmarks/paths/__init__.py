"""Lossy links, relays and uplinks, on the kernel bed."""
