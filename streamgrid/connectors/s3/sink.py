"""`s3.write`: a multipart upload that another process can take up.

Keys that may only write cannot look at the object, and often not at its parts. The server's own
checks as it joins the parts then have to do.

The keys of the task's state are a stored format.

url      the option
job      the job that began the upload
upload   the id of the multipart upload
mark     a random word in the object's metadata, by which it is known once published
length   the bytes taken
parts    how many parts have been cut
etags    by number, those that the server has accepted
unsent   by number, the others, each a list of bytes
tail     what follows the last part, likewise

So every byte is on the server or in the state, and none on the worker's disk.
"""

import asyncio
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from streamgrid.api import Context, StartOverError, StopReason, TaskError, TransientError
from streamgrid.connectors.backlog import Backlog
from streamgrid.connectors.s3.client import (
    RequestFailedError,
    ResumableError,
    S3Client,
    S3Reply,
    expected,
)
from streamgrid.connectors.s3.parts import (
    MAX_IN_FLIGHT,
    MAX_PARTS,
    PartBody,
    PartCutter,
    demands_equal_parts,
)
from streamgrid.connectors.s3.url_and_credentials import S3Location

MARK = "streamgrid-upload"
_EXISTS = "it already exists; remove it, or set if_exists to replace"
_TAKEN = "something else created it meanwhile; remove that, or set if_exists to replace"
_MAY_BE_OURS = (
    "; or else an earlier try, whose answer was lost, did write it: its keys may not look"
)
_UNGUARDED = (
    "its keys may not look for an object of that name, and the server cannot refuse to overwrite "
    "one; let them read it, or set if_exists to replace"
)
_BUCKET_IN_HOST = (
    "the endpoint names a bucket, so the object would get another key; "
    "take the bucket's name out of endpoint"
)
_CLASH = "on this server one name cannot be both an object and a folder; choose another url"
_FOLDER_SERVERS = ("SeaweedFS", "MinIO")
"""They keep keys as paths. Given both `a` and `a/b`, they leave one out of their listings."""
_FINAL_CODES = ("NoSuchUpload", "InvalidPart", "EntityTooSmall", "EntityTooLarge")
_UNSEEN = (401, 403, 404)
_ABORT_WITHIN = 2.0
_ASSEMBLY_TIMEOUT = 900.0

_WARN_AT_PART = 8000


class Upload:
    """The requests of one multipart upload. It keeps `saved`, the task's state, up to date."""

    def __init__(
        self, location: S3Location, s3: S3Client, saved: dict[str, Any], *, replace: bool
    ) -> None:
        self._location = location
        self._object = {"Bucket": location.bucket, "Key": location.key}
        self._s3 = s3
        self._saved = saved
        self._replace = replace
        self._cannot_read = False
        """The latest look at the object was refused."""

    def failure(self, cause: object, kind: type[TaskError] = TaskError) -> TaskError:
        return kind(f"cannot write {self._location.url}: {cause}")

    def failure_for(self, error: RequestFailedError) -> TaskError:
        """Once the upload has begun, expired keys or a full quota must not cost its parts."""
        if error.code == "ConditionalRequestConflict":
            return self.failure(error, StartOverError)
        is_final = error.code in _FINAL_CODES or "upload" not in self._saved
        return self.failure(error, TaskError if is_final else TransientError)

    async def open(self) -> bool:
        """Begins the upload or takes it up. Says whether it has yet to be published."""
        if "upload" not in self._saved:
            await self._begin()
        elif await self.was_published():
            return False
        else:
            await self.check()
        return True

    async def _begin(self) -> None:
        if not self._replace and await self._head():
            raise self.failure(_EXISTS)
        mark = uuid.uuid4().hex
        reply = await self._s3.request(
            "create_multipart_upload",
            "UploadId",
            **self._object,
            ContentType="application/octet-stream",
            Metadata={MARK: mark},
        )
        self._saved.update(upload=reply["UploadId"], mark=mark, etags={})
        if reply.get("Key") == f"{self._location.bucket}/{self._location.key}":
            raise self.failure(_BUCKET_IN_HOST)
        if reply["ResponseMetadata"]["HTTPHeaders"].get("server", "").startswith(_FOLDER_SERVERS):
            await self._refuse_clash()

    async def send(self, number: int, blocks: Sequence[bytes]) -> None:
        def put(client: Any) -> S3Reply:
            body.seek(0)
            reply = client.upload_part(
                **self._upload, PartNumber=number, Body=body, ContentMD5=body.md5()
            )
            return expected(reply, "ETag")

        with PartBody(blocks) as body:
            self._saved["etags"][number] = (await self._s3.run(put))["ETag"]

    async def check(self) -> None:
        """Checks that the server has each part as sent. Not all servers do as they join them."""
        if not (sent := dict(self._saved["etags"])):
            return
        try:
            held = await self._parts()
        except RequestFailedError as error:
            may_be_published = self._cannot_read and error.code == "NoSuchUpload"
            if error.code == "AccessDenied" or may_be_published:
                return
            raise
        for number, etag in sent.items():
            if (number, etag.strip('"')) not in held:
                raise self.failure(
                    f"the server has lost or changed part {number} of it; start the job afresh"
                )

    async def was_published(self) -> bool:
        return self._is_ours(await self._head())

    async def publish(self) -> None:
        await self._s3.retry(self._try_to_publish)
        if not (await self.was_published() or self._cannot_read):
            raise self.failure("something else removed or replaced it as soon as it was written")

    async def _try_to_publish(self) -> None:
        if not self._replace and (found := await self._head()):  # If-None-Match may be ignored
            if self._is_ours(found):
                return
            raise self.failure(_TAKEN, ResumableError)
        try:
            await self._complete(conditional=not self._replace)
        except RequestFailedError as error:
            if await self.was_published():  # by an attempt whose answer was lost
                return
            if error.status == 412 or error.code == "PreconditionFailed":
                cause = _EXISTS + _MAY_BE_OURS if self._cannot_read else _TAKEN
                raise self.failure(cause, ResumableError) from None
            if self._cannot_read and error.code == "NoSuchUpload":
                raise self.failure(f"{error}{_MAY_BE_OURS}") from None
            raise

    async def abort(self) -> None:
        if "upload" in self._saved:
            with suppress(RequestFailedError, TransientError, TimeoutError):
                async with asyncio.timeout(_ABORT_WITHIN):
                    await self._s3.request("abort_multipart_upload", **self._upload)

    @property
    def _upload(self) -> dict[str, Any]:
        return self._object | {"UploadId": self._saved["upload"]}

    async def _refuse_clash(self) -> None:
        bucket, key = self._location.bucket, self._location.key
        for folder in (key[:end] for end, character in enumerate(key) if end and character == "/"):
            if (await self._peek("head_object", Key=folder)).get("ContentLength"):
                raise self.failure(f"s3://{bucket}/{folder} is an object, and {_CLASH}")
        if (await self._peek("list_objects_v2", Prefix=f"{key}/", MaxKeys=1)).get("Contents"):
            raise self.failure(f"there are objects under it, and {_CLASH}")

    async def _peek(self, operation: str, **where: Any) -> S3Reply:
        """The reply, which is empty if there is nothing or the keys may not see it."""
        try:
            return await self._s3.request(operation, Bucket=self._location.bucket, **where)
        except RequestFailedError as error:
            if error.status not in _UNSEEN:
                raise
            return {}

    async def _head(self) -> S3Reply | None:
        try:
            found = await self._s3.request("head_object", **self._object)
        except RequestFailedError as error:
            if error.status not in _UNSEEN:
                raise
            self._cannot_read = error.status != 404
            return None
        self._cannot_read = False
        return found

    def _is_ours(self, found: S3Reply | None) -> bool:
        headers = found["ResponseMetadata"]["HTTPHeaders"] if found else {}
        if headers.get(f"x-amz-meta-{MARK}") != self._saved["mark"]:
            return False
        if (size := headers.get("content-length")) != str(length := self._saved["length"]):
            raise self.failure(f"the server has stored {size} of its {length} bytes; do not use it")
        return True

    async def _parts(self) -> set[tuple[int, str]]:
        held, after = set[tuple[int, str]](), 0
        while True:
            marker: dict[str, Any] = {"PartNumberMarker": after} if after else {}
            page = await self._s3.request(
                "list_parts", "Parts", "UploadId", "IsTruncated", **self._upload, **marker
            )
            held |= {
                (each["PartNumber"], each["ETag"].strip('"')) for each in page.get("Parts", ())
            }
            if not page.get("IsTruncated"):
                return held
            if (following := page.get("NextPartNumberMarker", 0)) <= after:
                raise self.failure("the server's list of parts goes in circles", TransientError)
            after = following

    async def _complete(self, *, conditional: bool) -> None:
        parts = [
            {"PartNumber": n, "ETag": etag} for n, etag in sorted(self._saved["etags"].items())
        ]
        parameters = self._upload | {"MultipartUpload": {"Parts": parts}}
        if conditional:
            parameters["IfNoneMatch"] = "*"
        try:
            await self._s3.run_once(
                lambda client: expected(
                    client.complete_multipart_upload(**parameters), "ETag", "Key"
                ),
                _ASSEMBLY_TIMEOUT,
            )
        except RequestFailedError as error:
            # Google says it with a 400.
            if not (conditional and (error.status == 501 or error.code == "NotImplemented")):
                raise
            if self._cannot_read:
                raise self.failure(_UNGUARDED, ResumableError) from None
            await self._complete(conditional=False)


async def write_object(
    ctx: Context, location: S3Location, part_size: int | None, backlog: Backlog, *, replace: bool
) -> None:
    took_over = ctx.state.setdefault("job", ctx.job) != ctx.job
    may_resume = True
    with S3Client(location, backlog, "write") as s3:
        upload = Upload(location, s3, ctx.state, replace=replace)
        try:
            try:
                await _write(ctx, s3, upload, part_size, backlog)
            except RequestFailedError as error:
                raise upload.failure_for(error) from None
        except TaskError as error:
            may_resume = took_over or isinstance(error, TransientError | ResumableError)
            raise
        finally:
            if not may_resume or ctx.stop_reason is StopReason.CANCELLED:
                await upload.abort()


async def _write(
    ctx: Context, s3: S3Client, upload: Upload, part_size: int | None, backlog: Backlog
) -> None:
    try:
        async with asyncio.TaskGroup() as requests:
            opening = requests.create_task(upload.open())
            await backlog.until_done_or_stalled(opening)
            if opening.done() and not await opening:
                return
            parts = PartCutter(ctx.state, part_size, equal=demands_equal_parts(s3.endpoint))
            await _PartSender(ctx, upload, opening, parts, backlog, requests).send_input()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    if opening.result():
        await ctx.wait(upload.check())
        await ctx.ready_to_commit()
        await upload.publish()


@dataclass
class _PartSender:
    """If the server is down from the start, parts are cut before the upload has been opened."""

    _ctx: Context
    _upload: Upload
    _opening: asyncio.Task[bool]
    _parts: PartCutter
    _backlog: Backlog
    _requests: asyncio.TaskGroup
    _turns: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(MAX_IN_FLIGHT))

    async def send_input(self) -> None:
        ctx, parts = self._ctx, self._parts
        self._backlog.take_over(parts.unsent_size)
        for number in ctx.state["unsent"]:
            self._requests.create_task(self._send(number))
        await self._send_what_is_ready()
        async for batch in ctx.input:
            if not isinstance(batch, bytes):
                raise TaskError(
                    f'it takes bytes, but "{ctx.input.origin}" sends records; '
                    "put an encode task before it"
                )
            parts.add(batch)
            await self._send_what_is_ready()
        await self._send_what_is_ready(last=True)

    async def _send_what_is_ready(self, *, last: bool = False) -> None:
        ctx, parts, backlog = self._ctx, self._parts, self._backlog

        def may_go_on() -> bool:
            if last:
                return not ctx.state["unsent"] and self._opening.done()
            return parts.has_room or backlog.has_room(parts.unsent_size)

        if parts.overflows:
            raise self._upload.failure(
                f"it needs over {MAX_PARTS} parts; set a larger part_size", ResumableError
            )
        while number := parts.cut(last=last):
            self._requests.create_task(self._send(number))
            if number == _WARN_AT_PART:
                way = "start the job afresh" if parts.equal else "stop the job and resume it"
                ctx.warn(
                    f"its object has used {number} of the {MAX_PARTS} parts that S3 allows; if the "
                    f"end is not near, {way} with a larger part_size"
                )
        backlog.note_waiting(ctx.state["unsent"])
        if not may_go_on():
            await ctx.wait(backlog.changed.until(may_go_on))

    async def _send(self, number: int) -> None:
        unsent = self._ctx.state["unsent"]
        if await self._opening:
            async with self._turns:
                await self._upload.send(number, unsent[number])
        size = sum(map(len, unsent.pop(number)))
        self._backlog.note_waiting(unsent)
        self._backlog.note_delivery(size, held=self._parts.unsent_size)
