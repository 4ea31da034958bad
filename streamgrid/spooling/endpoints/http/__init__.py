"""HTTP clients as an endpoint. Only `server` and `connections` do I/O, and need aiohttp."""
