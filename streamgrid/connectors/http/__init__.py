"""`http.write`. The module that imports aiohttp loads only when a task starts."""

from streamgrid.api import Context, task
from streamgrid.connectors import require
from streamgrid.connectors.backlog import DEFAULT_SPOOL
from streamgrid.connectors.http.options import Batch, BatchOption, BodyFormat, HttpUrl
from streamgrid.connectors.http.sink import HttpSink
from streamgrid.units import Duration, Size


@task(role="sink")
async def write(
    ctx: Context,
    url: HttpUrl,
    headers: dict[str, str] | None = None,
    batch: BatchOption | None = None,
    format: BodyFormat = "jsonl",
    timeout: Duration = 60.0,
    tls: bool | None = None,
    ca_file: str | None = None,
    cert_file: str | None = None,
    key_file: str | None = None,
    spool: Size = DEFAULT_SPOOL,
) -> None:
    """Posts records to a URL in batches of JSON, at least once."""
    require("aiohttp", extra="http")
    from streamgrid.connectors.http.endpoint import Endpoint, tls_context

    context = tls_context(ca_file, cert_file, key_file)
    endpoint = Endpoint(url, headers or {}, format, timeout, context)
    endpoint.check_privacy(True if ca_file or cert_file else tls)
    async with endpoint:
        await HttpSink(ctx, endpoint.post, batch or Batch(), spool).run()
