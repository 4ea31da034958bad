"""Finds the address, if any, at which a worker can be dialled from here."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from streamgrid.concurrency import BackgroundTasks, Signal
from streamgrid.errors import ProtocolError
from streamgrid.logging_setup import log_crash
from streamgrid.protocol.preamble import ANSWER_SIZE, DAEMON, Preamble, PreambleAnswer, tag
from streamgrid.transport.net.addresses import Address, connect, receive_exactly


async def knock(worker: str, addresses: Sequence[str], patience: float) -> str | None:
    """Tries all of the addresses at once, and returns the first at which that worker answers."""
    answers: dict[str, bool] = {}
    changed = Signal()

    async def ask(address: str) -> None:
        answers[address] = await _answers(worker, Address.parse(address), patience)
        changed.notify()

    async with BackgroundTasks(log_crash) as background:
        for address in addresses:
            background.spawn(ask(address))
        await changed.within(patience, lambda: any(answers.values()) or {*answers} == {*addresses})
    return next((address for address, answered in answers.items() if answered), None)


async def _answers(worker: str, address: Address, patience: float) -> bool:
    with suppress(OSError, ProtocolError, UnicodeError), await connect(address, patience) as sock:
        preamble = Preamble(DAEMON, tag(worker), DAEMON)
        await asyncio.get_running_loop().sock_sendall(sock, preamble.pack())
        answer = PreambleAnswer.unpack(await receive_exactly(sock, ANSWER_SIZE))
        return answer is not PreambleAnswer.WRONG_WORKER
    return False
