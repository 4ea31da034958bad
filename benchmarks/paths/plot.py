"""The README's plot: what each of three uplinks carries, while one of them fails and returns."""

from itertools import pairwise
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.harness import PAYLOAD
from benchmarks.paper.plot import STYLE
from benchmarks.paths.network import MBIT, describe, transfer, way, with_uplinks
from tests.testbed.stream import Arrivals

UPLINKS = {"fibre": way(50, 10), "satellite": way(30, 60, 0.005), "lte": way(15, 80, queue=0.5)}
_COLOURS = "#1f5fa8", "#e08a3c", "#5aa469"
_STEP = 0.5


async def plot(options, folder, targets):
    """The shares are the kernel's counts of what each device sent."""
    seconds, network = 1.5 * options.seconds, with_uplinks(UPLINKS)
    outage = {"worker": "a", "device": "fibre", "at": seconds / 3, "for": seconds / 3, "down": True}
    network = network.having(uplinks=[*network.keys["uplinks"], outage])
    sent = {name: Arrivals([]) for name in UPLINKS}
    times = []
    async with transfer(folder, network) as stream:
        for step in range(round(seconds / _STEP) + 1):
            await stream.until(step * _STEP)
            times.append(stream.now)
            for name, counts in sent.items():
                counts.totals.append((times[-1], stream.bed.traffic("a", name).sent))
    options.out.parent.mkdir(parents=True, exist_ok=True)
    draw(times[::2], sent, stream.arrivals, (seconds / 3, 2 * seconds / 3), options.out)
    print(f"        wrote {options.out}")


def draw(
    times: list[float],
    sent: dict[str, Arrivals],
    delivered: Arrivals,
    outage: tuple[float, float],
    path: Path,
) -> None:
    def mbits(arrivals: Arrivals) -> list[float]:
        return [0, *(arrivals.rate(*span) / MBIT for span in pairwise(times))]

    ceiling = sum(uplink.rate for uplink in UPLINKS.values()) * PAYLOAD / MBIT
    with rc_context(STYLE):
        figure = Figure(figsize=(8, 3), layout="constrained", facecolor="white")
        panel = figure.subplots()
        names = list(reversed(UPLINKS))
        panel.stackplot(
            times,
            *(mbits(sent[name]) for name in names),
            labels=[f"{name}: {describe(UPLINKS[name])}" for name in names],
            colors=_COLOURS[::-1],
            alpha=0.85,
        )
        panel.plot(times, mbits(delivered), color="#222222", label="delivered, in order")
        panel.axvspan(*outage, color="#eeeeee", zorder=0)
        panel.text(sum(outage) / 2, ceiling * 1.1, "the fibre is silent", ha="center")
        panel.set(xlim=(0, times[-1]), ylim=(0, ceiling * 1.25))
        panel.set(xlabel="Seconds since submission", ylabel="Mbit/s")
        figure.legend(loc="outside upper center", ncols=2, frameon=False, reverse=True)
        figure.savefig(path, metadata={"Date": None})
