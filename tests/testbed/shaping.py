"""The `tc` commands that give one direction of a link its rate. No I/O.

An htb class sets the rate. Its queue is a tbf too fast to shape anything, which is there because it
cuts up packets larger than its burst. So a fast link carries the kernel's 64 KB packets whole,
which is cheap, while on a slow one no packet takes long.
"""

_UNLIMITED = 5e9
_FRAME = 1514
_BURST = 0.01
"""Seconds of idleness that a link may make up for, and that its largest packet may take."""
SHORT_QUEUE = 0.1
"""Seconds of traffic that may wait."""
_MIN_BURST, _MAX_BURST = 2 * _FRAME, 2**20
_MIN_QUEUE, _MAX_QUEUE = 6 * _FRAME, 64 * 2**20
STEEP = 4
"""A fall by more than this drops the queue, which would take too long to drain."""


def root(device: str) -> str:
    """What no lane claims, which is the coordinator's traffic, passes unshaped."""
    return f"qdisc add dev {device} root handle 1: htb"


class Lane:
    """The traffic from subnet `source` that leaves the router by `device`."""

    def __init__(self, device: str, number: int, source: str) -> None:
        self._device = device
        self._class = f"1:{number:x}"
        self._source = source
        self._rate: float | None = None
        self._peak = 0.0
        """The highest rate since the queue was last dropped."""

    def create(self) -> list[str]:
        match = f"u32 match ip src {self._source} flowid {self._class}"
        return [self._pace(_UNLIMITED), f"filter add dev {self._device} protocol ip prio 1 {match}"]

    def change(self, rate: float) -> list[str]:
        """`rate` is in bytes a second, headers included. At 0 the lane is a black hole."""
        rate = min(rate, _UNLIMITED)
        if rate == self._rate:
            return []
        commands = []
        if not rate or rate * STEEP < self._peak:
            commands.append(self._queue("pfifo limit 0"))
            self._peak = 0.0
        self._rate, self._peak = rate, max(rate, self._peak)
        if rate:
            # Sized by the peak, since a tbf never lets go of a packet larger than its burst.
            largest = _burst(self._peak)
            limit = queue_limit(rate, SHORT_QUEUE)
            commands.append(self._pace(rate))
            commands.append(self._queue(f"tbf rate 100gbit burst {largest} limit {limit}"))
        return commands

    def _pace(self, rate: float) -> str:
        # tc keeps a burst as a time in 32 bits, which overflows below some 11 bytes a second.
        bits, burst = max(round(rate * 8), 1000), _burst(rate)
        htb = f"htb rate {bits}bit burst {burst} cburst {burst} quantum 65536"
        return f"class replace dev {self._device} parent 1: classid {self._class} {htb}"

    def _queue(self, qdisc: str) -> str:
        return f"qdisc replace dev {self._device} parent {self._class} {qdisc}"


def queue_limit(rate: float, seconds: float) -> int:
    return round(min(max(rate * seconds, _MIN_QUEUE), _MAX_QUEUE))


def _burst(rate: float) -> int:
    return round(min(max(rate * _BURST, _MIN_BURST), _MAX_BURST))
