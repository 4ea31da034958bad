"""Connections between processes, and the channels that outlive them."""
