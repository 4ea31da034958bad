"""`http.listen` and `syslog.listen`: endless sources of records, whose I/O a spool server does.

Their spools hold the records as JSON lines, and their state is that of `spool_client`.
"""

import os
from collections.abc import Mapping
from importlib.util import find_spec
from ipaddress import ip_address
from typing import Any, Literal

from streamgrid.api import TaskError, task
from streamgrid.api.decorator import with_hints
from streamgrid.api.plan_hints import PlanHints
from streamgrid.api.spool_context import SpoolContext
from streamgrid.errors import OptionError
from streamgrid.spooling.spool import DEFAULT_CAPACITY
from streamgrid.tasks import spool_client
from streamgrid.tasks.spool_client import EndpointSpec
from streamgrid.units import Size

_HTTP = "streamgrid.spooling.endpoints.http.server:HttpRequests"
_SYSLOG = "streamgrid.spooling.endpoints.syslog:SyslogMessages"


def _hints(options: Mapping[str, Any]) -> PlanHints:
    spool_client.check_spool(options["spool"])
    spool_client.check_port(options["port"])
    return PlanHints(gives="records")


def _http_hints(options: Mapping[str, Any]) -> PlanHints:
    host, token = options["host"], options["token"]
    if token is None and not _is_loopback(host):
        raise OptionError(
            "host",
            f'other machines can reach "{host}", so it needs a token; '
            "add token: {secret: NAME}, or listen on 127.0.0.1",
        )
    if token is not None and not (token.strip() and token.strip().isprintable()):
        raise OptionError("token", "it must be one line of text, and not empty")
    if options["key_file"] and not options["cert_file"]:
        raise OptionError("key_file", "it goes with cert_file; give both")
    for option in ("cert_file", "key_file"):
        if (path := options[option]) is not None and not os.path.isabs(path):
            raise OptionError(option, f'"{path}" is a relative path; start it with /')
    return _hints(options)


@with_hints(_http_hints)
@task(movable=False, role="source")
async def http(
    ctx: SpoolContext,
    port: int,
    host: str = "127.0.0.1",
    token: str | None = None,
    cert_file: str | None = None,
    key_file: str | None = None,
    spool: Size = DEFAULT_CAPACITY,
) -> None:
    """Takes JSON records and OTLP logs by HTTP, and answers once they are on the disk."""
    async with spool_client.never_ending(ctx):
        files = {"cert_file": _for_spool_server(cert_file), "key_file": _for_spool_server(key_file)}
        options = {"host": host, "port": port, "token": token, **files}
        _http_hints(options | {"spool": spool})  # the loader has not seen secrets, or `needs`
        if find_spec("aiohttp") is None:
            raise TaskError(
                'its worker lacks the "http" extra; there, in a checkout of streamgrid, '
                "run: pip install '.[http]'"
            )
        ctx.request_checkpoint()  # no request is answered before the first
        await spool_client.run_source(ctx, EndpointSpec(spool, _HTTP, options), as_records=True)


@with_hints(_hints)
@task(movable=False, role="source")
async def syslog(
    ctx: SpoolContext,
    port: int,
    host: str = "127.0.0.1",
    protocol: Literal["udp", "tcp", "both"] = "both",
    spool: Size = DEFAULT_CAPACITY,
) -> None:
    """Takes syslog messages by UDP and TCP, each as a record with its sender and its arrival."""
    async with spool_client.never_ending(ctx):
        options = {"host": host, "port": port, "protocol": protocol}
        _hints(options | {"spool": spool})
        await spool_client.run_source(ctx, EndpointSpec(spool, _SYSLOG, options), as_records=True)


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _for_spool_server(path: str | None) -> str | None:
    """Under `--root`, the runner has opened the file, and names it by its own descriptor."""
    return path and path.replace("/proc/self/", f"/proc/{os.getpid()}/", 1)
