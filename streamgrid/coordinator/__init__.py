"""The coordinator daemon. It decides where tasks run and when they move, and carries no data."""
