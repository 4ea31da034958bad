"""What the commands do, from Python."""

from streamgrid.client.asynchronous import AsyncClient
from streamgrid.client.blocking import Client
from streamgrid.client.pipelines import validate

__all__ = ["AsyncClient", "Client", "validate"]
