"""How busy the cores are that this worker may use, whoever is using them."""

import asyncio
import os
from collections.abc import Callable

from streamgrid.protocol.messages import Load

_EVERY = 1.0


async def report(send: Callable[[Load], None]) -> None:
    await asyncio.sleep(2 * _EVERY)  # so that a short `run` never pays for the import
    import psutil

    psutil.cpu_percent(percpu=True)
    while True:
        await asyncio.sleep(_EVERY)
        percents = psutil.cpu_percent(percpu=True)
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
        own = [percents[core] for core in allowed if core < len(percents)] or percents
        send(Load(len(own), sum(own) / 100))
