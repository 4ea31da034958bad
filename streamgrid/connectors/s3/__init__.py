"""`s3.read` and `s3.write`. The modules that import botocore load only when a task starts."""

from typing import Literal

from streamgrid.api import Context, task
from streamgrid.connectors import require
from streamgrid.connectors.backlog import DEFAULT_SPOOL, Backlog
from streamgrid.connectors.s3.parts import PartSize
from streamgrid.connectors.s3.url_and_credentials import ObjectUrl, Url, locate
from streamgrid.units import Size


@task(role="source", replayable=True)
async def read(
    ctx: Context,
    url: Url,
    endpoint: str | None = None,
    region: str | None = None,
    access_key: str | None = None,
    secret_key: str | None = None,
    session_token: str | None = None,
    end_lines: bool | None = None,
    profile: str | None = None,
    anonymous: bool = False,
) -> None:
    """Sends an S3 object, or all under a prefix that ends with a slash. Fails if one changes."""
    require("botocore", extra="s3")
    from streamgrid.connectors.s3.source import read_objects

    location = locate(
        ctx, url, endpoint, region, access_key, secret_key, session_token, profile, anonymous
    )
    await read_objects(ctx, location, end_lines)


# S3 cannot fence a writer. Staying on one worker does, since it ends a runner before it starts the
# next: otherwise one that had been given up for dead could overwrite a part of its successor.
@task(movable=False, role="sink", replayable=True)
async def write(
    ctx: Context,
    url: ObjectUrl,
    endpoint: str | None = None,
    region: str | None = None,
    access_key: str | None = None,
    secret_key: str | None = None,
    session_token: str | None = None,
    if_exists: Literal["fail", "replace"] = "fail",
    part_size: PartSize | None = None,
    profile: str | None = None,
    anonymous: bool = False,
    spool: Size = DEFAULT_SPOOL,
) -> str:
    """Writes an S3 object, which appears only when complete. Returns its URL."""
    require("botocore", extra="s3")
    from streamgrid.connectors.s3.sink import write_object

    location = locate(
        ctx, url, endpoint, region, access_key, secret_key, session_token, profile, anonymous
    )
    await write_object(
        ctx, location, part_size, Backlog(ctx, spool), replace=if_exists == "replace"
    )
    return url
