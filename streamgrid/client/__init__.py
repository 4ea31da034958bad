"""What the commands do, from Python."""

from streamgrid.client.async_client import AsyncClient
from streamgrid.client.blocking_client import Client
from streamgrid.client.validation import validate

__all__ = ["AsyncClient", "Client", "validate"]
