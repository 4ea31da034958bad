"""A worker's settings: the keys of its config file."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Self

from streamgrid.pipeline.task_types import BEYOND_ROOTS
from streamgrid.tasks import BUILTINS
from streamgrid.transport.channel.flow_control import DEFAULT_CAP
from streamgrid.transport.net.addresses import (
    DEFAULT_COORDINATOR,
    Address,
    AddressText,
    AddressTexts,
)
from streamgrid.units import Duration, Parsed, Rate, Size

_DEVICE = re.compile(r"[^\s/:]+")
_LONGEST_DEVICE = 15


@dataclass(frozen=True, kw_only=True)
class UplinkConfig:
    __pydantic_config__ = {"extra": "forbid"}

    device: str
    backup: bool = False
    max_rate: Rate | None = None
    monthly_budget: Size | None = None
    advertise: AddressTexts = ()
    """Where other workers reach the port by this uplink, if not at the device's own address."""

    def __post_init__(self) -> None:
        is_name = _DEVICE.fullmatch(self.device) and self.device.isprintable()
        if not is_name or len(self.device.encode()) > _LONGEST_DEVICE:
            raise ValueError(f"{self.device!r} cannot be a device's name; `ip link` lists them")
        _check_rate(self.max_rate)


def _check_rate(max_rate: float | None) -> None:
    if max_rate is not None and max_rate < 8000:
        raise ValueError("max_rate must be at least 8KB/s")


def _spelt_out(uplink: object) -> object:
    return {"device": uplink} if isinstance(uplink, str) else uplink


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    __pydantic_config__ = {"extra": "forbid"}

    name: str = ""
    coordinator: AddressText = DEFAULT_COORDINATOR
    token_file: Path | None = None
    listen: AddressText | None = None
    """The default is any free port, on the address from which the coordinator is reached.

    With uplinks, it is any free port on all addresses.
    """
    advertise: AddressTexts = ()
    no_listen: bool = False
    uplinks: tuple[Annotated[UplinkConfig, Parsed("uplink", _spelt_out, ())], ...] = ()
    labels: dict[str, str] = field(default_factory=dict)
    allow: tuple[str, ...] | None = None
    roots: tuple[Path, ...] = ()
    """Built-in tasks touch no file outside these folders."""
    state_dir: Path | None = None
    secrets_dir: Path | None = None
    metrics: AddressText | None = None
    max_rate: Rate | None = None
    monthly_budget: Size | None = None
    max_window: Size = DEFAULT_CAP
    connect_timeout: Duration = 30.0
    """How long a task that moves here may take to make its connections."""
    drain_timeout: Duration = 60.0
    """How long a worker that is told to stop waits for its tasks to move."""

    def __post_init__(self) -> None:
        if self.max_window < 2**16:
            raise ValueError("max_window must be at least 64KiB")
        _check_rate(self.max_rate)
        if self.allow == ():
            raise ValueError("allow needs a task type; without the key, all are allowed")
        if self.no_listen and (self.listen or self.advertised):
            raise ValueError("no_listen rules out listen and advertise")
        for address in self.advertised:
            if Address.parse(address).is_wildcard:
                raise ValueError(f"no one can dial {address}; advertise this machine's address")
        named = [each.device for each in self.uplinks]
        if twice := next((each for each in named if named.count(each) > 1), None):
            raise ValueError(f'uplink "{twice}" is named twice')

    @property
    def allowed(self) -> tuple[str, ...] | None:
        """Code is not held to `roots`, so with those it runs only if `allow` names it."""
        if self.allow is None and self.roots:
            return tuple(uses for uses in BUILTINS if uses not in BEYOND_ROOTS)
        return self.allow

    @property
    def advertised(self) -> tuple[str, ...]:
        """The addresses that are given for the worker, or for any of its uplinks."""
        return *self.advertise, *(at for each in self.uplinks for at in each.advertise)

    def with_uplinks(self, devices: Iterable[str]) -> Self:
        """Makes these the uplinks. One that is already named keeps its settings."""
        known = {each.device: each for each in self.uplinks}
        return replace(
            self, uplinks=tuple(known.get(each) or UplinkConfig(device=each) for each in devices)
        )
