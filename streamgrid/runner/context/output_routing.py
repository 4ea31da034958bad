"""Which consumers get what of a task's output. Nothing here waits."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from streamgrid.api.spool_context import Outlet
from streamgrid.errors import TaskError
from streamgrid.protocol.frames import NO_LINEAGE, Frame, Kind
from streamgrid.protocol.job_spec import OutputRoute, Wiring
from streamgrid.records.batch import Records, Values
from streamgrid.records.partitioning import Partitioner
from streamgrid.records.windowing.watermarks import Tick
from streamgrid.runner.context import batch_framing
from streamgrid.transport.channel.sender_receiver import ChannelSender


class Parcel(NamedTuple):
    frames: list[Frame]
    senders: Sequence[ChannelSender]
    to_any: bool = False
    """The frames are for one sender that has room, rather than for all."""


class Shipment(NamedTuple):
    parcels: list[Parcel]
    size: int = 0
    """The bytes in one copy of the batch."""


class _Audience(NamedTuple):
    splits: list["_Split"]
    whole: list[ChannelSender]

    def pack(self, batch: bytes | Records, as_json: bool) -> Shipment:
        copies = [split.pack(batch, as_json) for split in self.splits]
        if self.whole or not copies:
            copies.append([Parcel(batch_framing.pack(batch, as_json=as_json), self.whole)])
        size = sum(len(frame.payload) for parcel in copies[-1] for frame in parcel.frames)
        return Shipment([parcel for copy in copies for parcel in copy if parcel.frames], size)


class Router:
    def __init__(self, outputs: Mapping[str, ChannelSender], wiring: Wiring) -> None:
        self._as_json = wiring.as_json
        self._splits = [_Split(route, outputs) for route in wiring.routes]
        self._audiences: dict[tuple[str, ...], _Audience] = {}
        """The consumers by the task's outputs that they get. Most tasks name no outputs."""
        self._rejects = [outputs[wiring.rejects]] if wiring.rejects else []
        self._consumers = [sender for name, sender in outputs.items() if name != wiring.rejects]
        shared = {name for route in wiring.routes for name in route.instances} | {wiring.rejects}
        self._whole = [sender for name, sender in outputs.items() if name not in shared]
        for route, split in zip(wiring.routes, self._splits, strict=True):
            self._audience(wiring.outputs.get(route.instances[0], ())).splits.append(split)
        for name in (name for name in outputs if name not in shared):
            self._audience(wiring.outputs.get(name, ())).whole.append(outputs[name])
        keyed = (
            sender
            for split in self._splits
            if split.partition is not None
            for sender in split.senders
        )
        self._needed = [*self._whole, *self._rejects, *keyed]
        self._pools = [split.senders for split in self._splits if split.is_pool]
        self._dealt = [each for split in self._splits if split.dealt_by for each in split.senders]
        self._turns = Counter[ChannelSender]()
        self.joins = {
            name: _consumer_of(each) for each in wiring.routes if each.joins for name in each.key
        }
        """The fields by which the task's records are to meet those of another task, and where."""

    def has_room(self, overdraft: int = 0) -> bool:
        """A dealt route has room only when it is empty: see tasks/exec/segments/joiner.py."""
        if not overdraft and any(sender.outbox.held for sender in self._dealt):
            return False
        return all(sender.has_room(overdraft) for sender in self._needed) and all(
            any(sender.has_room(overdraft) for sender in pool) for pool in self._pools
        )

    @property
    def outlet(self) -> Outlet:
        connections = [sender.connection for sender in self._consumers if sender.connection]
        return Outlet(
            min((sender.portion for sender in self._consumers), default=0),
            max((sender.delay for sender in self._consumers), default=0.0),
            any(each.is_sending for each in connections),
        )

    def mark(self, lag: float, *, ahead: int = 0) -> None:
        """A mark that is `ahead` is for the next batch, which does not go to the rejects."""
        for sender in self._consumers if ahead else (*self._consumers, *self._rejects):
            sender.mark(lag, ahead=ahead)

    def pack(self, batch: bytes | Records, outputs: Sequence[str] = ()) -> Shipment:
        """`outputs` names the output of each record, if the task has several."""
        parcels, size = [], 0
        for taken, audience in (self._audiences or {(): _Audience([], [])}).items():
            part = batch
            if taken and isinstance(batch, Records):
                part = batch.select([output in taken for output in outputs])
            shipment = audience.pack(part, self._as_json)
            parcels += shipment.parcels
            size += shipment.size
        return Shipment(parcels, size)

    def pack_rejects(self, rejects: Records) -> Shipment:
        return Shipment([Parcel(batch_framing.pack(rejects), self._rejects)])

    def pack_break(self) -> Shipment:
        return Shipment([Parcel([Frame(Kind.BREAK)], self._whole)])

    def send(self, shipment: Shipment, lineage: int | None) -> None:
        for frames, senders, to_any in shipment.parcels:
            for sender in [self._choose(senders)] if to_any else senders:
                for frame in frames:
                    sender.put(frame._replace(lineage=NO_LINEAGE if lineage is None else lineage))
                if sender in self._dealt:
                    sender.backed_up.set(True)  # or a slow link would not show as the limit

    def tick(self, tick: Tick) -> None:
        frame = Frame(Kind.TICK, payload=msgspec.msgpack.encode(tick[1:]), lineage=tick.lineage)
        for sender in self._consumers:
            if tick.must_arrive or sender.has_room():
                sender.put(frame)

    def _audience(self, taken: tuple[str, ...]) -> _Audience:
        return self._audiences.setdefault(taken, _Audience([], []))

    def _choose(self, pool: Sequence[ChannelSender]) -> ChannelSender:
        self._turns[pool[0]] += 1
        free = [sender for sender in pool if sender.has_room()] or pool
        return free[self._turns[pool[0]] % len(free)]


class _Split:
    def __init__(self, route: OutputRoute, outputs: Mapping[str, ChannelSender]) -> None:
        self.senders = [outputs[name] for name in route.instances]
        self.partition = Partitioner(route.key, len(self.senders)) if route.key else None
        self.dealt_by = route.dealt_by
        self.is_pool = not (route.key or route.dealt_by)
        self._consumer = _consumer_of(route)

    def pack(self, batch: bytes | Records, as_json: bool) -> list[Parcel]:
        if isinstance(batch, bytes):
            raise TaskError(
                f'it sends bytes, which the instances of "{self._consumer}" cannot share; '
                "send records, or put a decode task between them"
            )
        if self.dealt_by:
            hands: list[list[Any]] = [[] for _ in self.senders]
            for record in batch.items:
                hands[record[self.dealt_by]].append(record)
            dealt = zip(hands, self.senders, strict=True)
            return [Parcel(batch_framing.pack(Values(hand)), [sender]) for hand, sender in dealt]
        if self.partition is not None:
            parts = zip(self.partition.split(batch), self.senders, strict=True)
            return [Parcel(batch_framing.pack(part), [sender]) for part, sender in parts]
        step = len(batch) // len(self.senders) + 1
        slices = (batch[at : at + step] for at in range(0, len(batch) or 1, step))
        return [
            Parcel(batch_framing.pack(each, as_json=as_json), self.senders, True) for each in slices
        ]


def _consumer_of(route: OutputRoute) -> str:
    """The name in the pipeline, which the route's instances share."""
    return route.instances[0].rpartition(".")[0]
