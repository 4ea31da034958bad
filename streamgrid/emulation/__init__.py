"""Network scenarios, and playing them between processes on one machine."""
