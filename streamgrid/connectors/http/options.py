"""The options of `http.write`. No error here quotes a URL, which may hold a token."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from streamgrid.units import Duration, Parsed, Size

BodyFormat = Literal["jsonl", "json"]

_MAX_SIZE = 16 * 2**20


@dataclass(frozen=True)
class Batch:
    """A request goes once it has reached any of these."""

    __pydantic_config__: ClassVar = {"extra": "forbid"}

    count: int = 1000
    size: Size = 10**6
    time: Duration = 1.0

    def __post_init__(self) -> None:
        if self.count < 1:
            raise ValueError("its count must be 1 or more")
        if not 0 < self.size <= _MAX_SIZE:
            raise ValueError("its size must be from 1 B to 16MiB")


def _batch(value: object) -> object:
    return {"count": value} if isinstance(value, int | str) else value


def _url(url: object) -> object:
    if not (isinstance(url, str) and url.lower().startswith(("http://", "https://", "<secret "))):
        raise ValueError("write it as https://HOST/PATH or http://HOST:PORT/PATH")
    return url


BatchOption = Annotated[Batch, Parsed("batch", _batch, ())]
HttpUrl = Annotated[str, Parsed("url", _url, ("string",))]
