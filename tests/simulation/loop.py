"""One event loop, in virtual time, shared by every simulated process.

Each callback belongs to the process whose context it runs in. A killed process's callbacks never
run, so not even its `finally` blocks do, and a stopped one's wait until it is continued.
"""

import asyncio
import heapq
import itertools
from collections import deque
from contextvars import Context, ContextVar, copy_context

STEP = 1e-5
"""The time that a callback takes."""

_process = ContextVar("process", default=None)


def here():
    """The process that is running. None stands for the kernel, which nothing interrupts."""
    return _process.get()


class Process:
    def __init__(self, loop, host, name):
        self.host, self.name = host, name
        self.alive = True
        self.deferred = None
        """While it is stopped, the callbacks that have come due."""
        self.at_exit = []
        self.context = loop.kernel.copy()
        self.context.run(_process.set, self)
        self._loop = loop

    @property
    def stopped(self):
        return self.deferred is not None

    def spawn(self, coroutine):
        return self._loop.create_task(coroutine, context=self.context.copy())

    def stop(self):
        if self.alive and not self.stopped:
            self.deferred = []
            self._loop.interrupted.append(self)

    def resume(self):
        if self.alive and self.stopped:
            self._loop.ready.extendleft(reversed(self.deferred))
            self.deferred = None

    def kill(self):
        if self.alive:
            self.stop()
            self.alive = False
            for release in self.at_exit:
                release()


class Handle:
    __slots__ = "arguments", "callback", "context"

    def __init__(self, callback, arguments, context):
        self.callback, self.arguments = callback, arguments
        self.context = copy_context() if context is None else context

    def cancel(self):
        self.callback = self.arguments = None


class Task(asyncio.Task):
    """Hashed by its number and not its address, so that sets of tasks keep one order."""

    def __init__(self, number, coroutine, **options):
        self._number = number
        super().__init__(coroutine, **options)

    def __hash__(self):
        return self._number


class Loop(asyncio.AbstractEventLoop):
    def __init__(self, on_error):
        self.now = 0.0
        self.steps = 0
        self.kernel = Context()
        self.ready = deque()
        self.interrupted = []
        """The processes that have ever been stopped or killed."""
        self._on_error = on_error
        self._timers = []
        self._numbers = itertools.count()
        self._tasks = {}  # keeps those of the dead from the collector, which would run their code
        self._halted = False

    def run(self):
        """Returns after `stop`, or when nothing is left to happen."""
        self._halted = False
        asyncio._set_running_loop(self)
        try:
            while not self._halted and (self.ready or self._timers):
                self._turn()
        finally:
            asyncio._set_running_loop(None)

    def stop(self):
        self._halted = True

    def close(self):
        """Cancels every task, of the living and the dead, until it has unwound."""
        self._on_error = lambda *_: None

        def cancel_all():
            while self.interrupted:
                process = self.interrupted.pop()
                process.alive = True
                process.resume()
            for task in self._tasks:
                task.cancel()
            if self._tasks:
                self.call_later(1.0, cancel_all, context=self.kernel)
            else:
                self.stop()

        self._timers.clear()
        self.call_soon(cancel_all, context=self.kernel)
        while self._tasks:
            self.run()

    def time(self):
        return self.now

    def call_soon(self, callback, *arguments, context=None):
        self.ready.append(handle := Handle(callback, arguments, context))
        return handle

    def call_later(self, delay, callback, *arguments, context=None):
        return self.call_at(self.now + delay, callback, *arguments, context=context)

    def call_at(self, when, callback, *arguments, context=None):
        handle = Handle(callback, arguments, context)
        heapq.heappush(self._timers, (when, next(self._numbers), handle))
        return handle

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, *, name=None, context=None):
        task = Task(next(self._numbers), coroutine, loop=self, name=name, context=context)
        self._tasks[task] = None
        task.add_done_callback(self._tasks.pop, context=self.kernel)
        return task

    def call_exception_handler(self, context):
        self._on_error(context["message"], context.get("exception"))

    def get_debug(self):
        return False

    def is_closed(self):
        return False

    def _turn(self):
        ready, timers = self.ready, self._timers
        if not ready:
            self.now = max(self.now, timers[0][0])
        while timers and timers[0][0] <= self.now:
            ready.append(heapq.heappop(timers)[2])
        for _ in range(len(ready)):
            handle = ready.popleft()
            if handle.callback is None:
                continue
            process = handle.context.get(_process)
            if process and process.deferred is not None:
                process.deferred.append(handle)
                continue
            self.now += STEP
            self.steps += 1
            try:
                handle.context.run(handle.callback, *handle.arguments)
            except Exception as error:
                self._on_error("a callback raised", error)
