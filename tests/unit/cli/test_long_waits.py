"""What `stop` and `cancel` say while they wait."""

import asyncio
from unittest.mock import AsyncMock

from streamgrid.cli.commands import jobs


async def test_a_long_wait_is_explained(monkeypatch):
    said = asyncio.Queue()
    monkeypatch.setattr(jobs, "_EXPLAIN_AFTER", 0)
    monkeypatch.setattr(jobs, "say", said.put_nowait)
    ask = jobs._with_hint("logs", lambda *_: said.get(), "if refused", "--now ends the wait")
    assert (await ask(AsyncMock())).endswith("see `streamgrid why logs`; --now ends the wait")
