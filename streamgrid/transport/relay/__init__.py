"""Blind relays: how a worker gets through one, and the process that forwards its bytes."""
