"""`checksum`, and the task that the loader adds to compare two. The state is a stored format.

sums    the `crc32` and the `length` so far
chain   with a digest, the latest hash (`link`) and the `rest` that has yet to fill a block
"""

import hashlib
import re
import zlib
from collections.abc import Mapping
from typing import Any

from streamgrid.api import Context, TaskError, task
from streamgrid.api.decorator import with_hints
from streamgrid.api.plan_hints import PlanHints, Traits
from streamgrid.api.record_context import FileBoundary, RecordContext
from streamgrid.errors import OptionError
from streamgrid.records.batch import Records
from streamgrid.tasks.input_checks import expect_bytes

_BLOCK = 8192
_DIGEST = re.compile(r"[0-9a-f]{64}")


def _hints(options: Mapping[str, Any]) -> PlanHints:
    if options["expect"] is not None and not _DIGEST.fullmatch(options["expect"]):
        raise OptionError("expect", "it must be the 64 characters of a checksum task's digest")
    return PlanHints("bytes", "bytes", deterministic=True)


@with_hints(_hints, Traits(comparer="checksum.compare"))
@task(role="transform")
async def checksum(
    ctx: RecordContext, verify: str | None = None, digest: bool = False, expect: str | None = None
) -> dict[str, int | str]:
    """Passes bytes on, and returns their CRC-32 and length.

    With any option it also returns a `digest` that is fit to detect tampering. The job fails unless
    that equals `expect`, or the digest of the checksum task that `verify` names.
    """
    sums = ctx.state.setdefault("sums", {"crc32": 0, "length": 0})
    wants_digest = digest or verify is not None or expect is not None
    if wants_digest and not sums["length"]:
        ctx.state["chain"] = {"link": bytes(32), "rest": b""}
    elif wants_digest and "chain" not in ctx.state:
        raise TaskError("it was saved without a digest; change that back, or start the job afresh")
    chain = ctx.state.get("chain")
    async for event in ctx.events:
        if isinstance(event, FileBoundary):
            ctx.end_file()
        elif isinstance(event, bytes | Records):
            sums["crc32"] = zlib.crc32(batch := expect_bytes(ctx, event), sums["crc32"])
            sums["length"] += len(batch)
            if chain:
                _extend(chain, batch)
            await ctx.emit(batch)
    if not chain:
        return dict(sums)
    found = hashlib.sha256(chain["link"] + chain["rest"]).hexdigest()
    if expect not in (None, found):
        raise TaskError(
            f"its {sums['length']} bytes have the digest {found}, and not the one in expect; "
            "they are damaged, or are other data (what sha256sum prints is not this digest)"
        )
    return {**sums, "digest": found}


@task
async def compare(
    ctx: Context, names: list[str], original: dict[str, Any], copy: dict[str, Any]
) -> None:
    """Compares two results that come from the coordinator, so no relay can make them agree.

    A sink publishes only once every task that does not depend on it has succeeded, including this.
    """
    if "digest" not in original.keys() & copy.keys():
        raise TaskError("a checksum task had finished without a digest; start the job afresh")
    if original != copy:
        seen = (
            f'"{name}" saw {each["length"]} bytes with the digest {each["digest"][:16]}...'
            for name, each in zip(names, (original, copy), strict=True)
        )
        raise TaskError(
            f"the copy differs from the original: {', but '.join(seen)}; "
            "check the tasks and the workers between them, and run the job again"
        )


def _extend(chain: dict[str, bytes], data: bytes) -> None:
    """SHA-256 cannot be saved in mid-stream, so each block is hashed after the hash before it."""
    link, pending = chain["link"], chain["rest"] + data
    whole = len(pending) - len(pending) % _BLOCK
    for at in range(0, whole, _BLOCK):
        link = hashlib.sha256(link + pending[at : at + _BLOCK]).digest()
    chain.update(link=link, rest=pending[whole:])
