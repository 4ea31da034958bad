"""A daemon's part in relaying: as the relay, and as an end that has no port to be dialled at."""
