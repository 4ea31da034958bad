"""`s3.read`. The keys of its state are a stored format.

url      the option
ahead    the objects still to read, each as (key, size, ETag), the present one last
offset   how much of the present one has been sent
done     the bytes of those that are read
"""

import asyncio
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any

from streamgrid.api import Context, TaskError, TransientError
from streamgrid.connectors.s3.client import RequestFailedError, S3Client, expected
from streamgrid.connectors.s3.url_and_credentials import S3Location, is_prefix

S3Object = tuple[str, int, str]
"""An object's key, size and ETag."""

MAX_OBJECTS = 1_000_000
_CHANGED = "it has changed or gone since the job began; start the job afresh once it is at rest"
RANGE = 4 * 2**20
_RANGES_AHEAD = 8
_BLOCK = 256 * 2**10
_TEXT_SUFFIXES = (".csv", ".json", ".jsonl", ".log", ".ndjson", ".tsv", ".txt")


class Bucket:
    """Lists and fetches objects, and puts failures in plain words."""

    def __init__(self, location: S3Location, s3: S3Client) -> None:
        self._name, self._key = location.bucket, location.key
        self._s3 = s3

    async def entries(self) -> list[S3Object]:
        """The objects in order of key, which not every server keeps to."""
        key = self._key
        with self._explained(key, begun=False):
            if is_prefix(key):
                return sorted(await self._list(key))
            found = await self._s3.request(
                "head_object", "ContentLength", Bucket=self._name, Key=key
            )
            return [self._entry(key, found["ContentLength"], found.get("ETag"))]

    async def fetch(self, entry: S3Object, start: int, end: int) -> bytes:
        key, size, etag = entry

        def get(client: Any) -> bytes:
            reply = client.get_object(
                Bucket=self._name, Key=key, Range=f"bytes={start}-{end - 1}", IfMatch=f'"{etag}"'
            )
            with closing(reply["Body"]) as body:
                if expected(reply, "ETag")["ETag"].strip('"') != etag:  # If-Match may be ignored
                    raise self._failure(key, _CHANGED)
                whole = f"bytes 0-{reply.get('ContentLength', 0) - 1}/{size}"
                if reply.get("ContentRange", whole) != f"bytes {start}-{end - 1}/{size}":
                    raise self._failure(key, "the server does not send the range that is asked for")
                data: bytes = body.read()
            if len(data) != end - start:
                raise RequestFailedError("the server's reply was cut short", is_transient=True)
            return data

        with self._explained(key, begun=True):
            return await self._s3.run(get)

    async def _list(self, prefix: str) -> set[S3Object]:
        found, after = set[S3Object](), dict[str, str]()
        while True:
            page = await self._s3.request(
                "list_objects_v2", "IsTruncated", Bucket=self._name, Prefix=prefix, **after
            )
            for each in page.get("Contents", ()):
                if each["Size"] or each["Key"] != prefix:  # with which consoles mark a folder
                    found.add(self._entry(each["Key"], each["Size"], each.get("ETag")))
            if len(found) > MAX_OBJECTS:
                cause = f"it has over {MAX_OBJECTS} objects; read longer prefixes in turn"
                raise self._failure(prefix, cause)
            if not page["IsTruncated"]:
                break
            token = page.get("NextContinuationToken")
            if not token or token in after.values():
                raise self._failure(prefix, "the server's listing does not go on to its end")
            after = {"ContinuationToken": token}
        if not found:
            raise self._failure(prefix, "there is no object under that prefix")
        return found

    def _entry(self, key: str, size: int, etag: str | None) -> S3Object:
        if size and not etag:
            raise self._failure(key, "the server gives no ETag, so a change would not show")
        return key, size, (etag or "").strip('"')

    def _failure(self, key: str, cause: str, kind: type[TaskError] = TaskError) -> TaskError:
        return kind(f"cannot read s3://{self._name}/{key}: {cause}")

    @contextmanager
    def _explained(self, key: str, *, begun: bool) -> Iterator[None]:
        """Once reading has begun, a refusal may mean expired keys, which must not end the job."""
        try:
            yield
        except RequestFailedError as error:
            cause, is_transient = str(error), begun
            if error.status in (404, 412, 416) and begun:
                cause, is_transient = _CHANGED, False
            elif error.status == 404:
                cause = "there is no such bucket"
                if not is_prefix(key):
                    cause += " or object; to read all under a prefix, end the url with a slash"
            raise self._failure(key, cause, TransientError if is_transient else TaskError) from None


async def read_objects(ctx: Context, location: S3Location, end_lines: bool | None) -> None:
    with S3Client(location, ctx, "read") as s3:
        await _read(ctx, Bucket(location, s3), end_lines)


async def _read(ctx: Context, bucket: Bucket, end_lines: bool | None) -> None:
    state = ctx.state
    if "ahead" not in state:
        entries = await ctx.wait(bucket.entries())
        state.update(ahead=[each for each in reversed(entries) if each[1]], offset=0, done=0)
    total = state["done"] + sum(size for _, size, _ in state["ahead"])
    ctx.progress(state["done"] + state["offset"], total)
    ranges = _ranges(state["ahead"][::-1], state["offset"])
    fetches = deque[asyncio.Task[bytes]]()
    try:
        while state["ahead"]:
            for each in islice(ranges, _RANGES_AHEAD - len(fetches)):
                fetches.append(asyncio.create_task(bucket.fetch(*each)))
            data = await ctx.wait(fetches[0])
            fetches.popleft()
            for start in range(0, len(data), _BLOCK):
                await _send(ctx, data[start : start + _BLOCK], end_lines)
                ctx.progress(state["done"] + state["offset"], total)
                await ctx.safe_point()
    finally:
        for fetch in fetches:
            fetch.cancel()
        await asyncio.gather(*fetches, return_exceptions=True)


def _ranges(entries: list[S3Object], offset: int) -> Iterator[tuple[S3Object, int, int]]:
    """Each range is one request, so that no connection stands open while a consumer is slow."""
    for entry in entries:
        for start in range(offset, size := entry[1], RANGE):
            yield entry, start, min(start + RANGE, size)
        offset = 0


async def _send(ctx: Context, block: bytes, end_lines: bool | None) -> None:
    state, ahead = ctx.state, ctx.state["ahead"]
    (key, size, _), offset = ahead[-1], state["offset"] + len(block)
    if end_lines is not False:
        ctx.expect_partitions([key for key, *_ in ahead[-2:]])
        ctx.switch_partition(key)
    if offset < size:
        await ctx.emit(block)
        state["offset"] = offset
        return
    divides = len(ahead) > 1 and end_lines is not False
    if not block.endswith(b"\n") and (end_lines or (divides and _is_text(key, block))):
        block += b"\n"
    await ctx.emit(block)
    if divides:
        ctx.end_file()
    ahead.pop()
    state.update(offset=0, done=state["done"] + offset)


def _is_text(key: str, end: bytes) -> bool:
    """Goes by the name, which tells text from a piece of a file. With a NUL it may be UTF-16."""
    return key.lower().endswith(_TEXT_SUFFIXES) and b"\0" not in end
