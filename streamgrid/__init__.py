"""Stream processing that moves running tasks away from slow wide-area links.

The names below are the public API, with those of the packages `scheduling`, `forecasting` and
`testing`. They load on first use, so that each kind of process imports only what it runs.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from streamgrid.api import Context as Context
    from streamgrid.api import EventTime as EventTime
    from streamgrid.api import InputPath as InputPath
    from streamgrid.api import OutputPath as OutputPath
    from streamgrid.api import StopReason as StopReason
    from streamgrid.api import Timers as Timers
    from streamgrid.api import task as task
    from streamgrid.client import AsyncClient as AsyncClient
    from streamgrid.client import Client as Client
    from streamgrid.client import validate as validate
    from streamgrid.client.sync.result import SyncResult as SyncResult
    from streamgrid.client.sync.transfer import sync as sync
    from streamgrid.client.sync.transfer import sync_async as sync_async
    from streamgrid.deploy.embedded.run import run as run
    from streamgrid.deploy.embedded.run import run_async as run_async
    from streamgrid.deploy.up_down import down as down
    from streamgrid.deploy.up_down import up as up
    from streamgrid.errors import ConfigError as ConfigError
    from streamgrid.errors import ConnectError as ConnectError
    from streamgrid.errors import RequestError as RequestError
    from streamgrid.errors import StartOverError as StartOverError
    from streamgrid.errors import StreamgridError as StreamgridError
    from streamgrid.errors import TaskError as TaskError
    from streamgrid.errors import TransientError as TransientError
    from streamgrid.protocol.status import JobStatus as JobStatus
    from streamgrid.transport.security.tokens import new_token as new_token
    from streamgrid.units import Duration as Duration
    from streamgrid.units import Rate as Rate
    from streamgrid.units import Size as Size
else:
    _NAMES_BY_MODULE = {
        "api": ("Context", "EventTime", "InputPath", "OutputPath", "StopReason", "Timers", "task"),
        "client": ("AsyncClient", "Client", "validate"),
        "client.sync.result": ("SyncResult",),
        "client.sync.transfer": ("sync", "sync_async"),
        "deploy.embedded.run": ("run", "run_async"),
        "deploy.up_down": ("down", "up"),
        "errors": (
            "ConfigError",
            "ConnectError",
            "RequestError",
            "StartOverError",
            "StreamgridError",
            "TaskError",
            "TransientError",
        ),
        "protocol.status": ("JobStatus",),
        "transport.security.tokens": ("new_token",),
        "units": ("Duration", "Rate", "Size"),
    }
    __all__ = sorted(name for names in _NAMES_BY_MODULE.values() for name in names)

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
