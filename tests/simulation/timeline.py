"""Virtual time, and one event loop for each simulated process."""

import asyncio
import heapq
import itertools
import math
from contextvars import copy_context

from tarry.client import connection
from tarry.model.clock import SECOND

BEGINNING = 1_900_000_000 * SECOND
_CALLBACK_MICROS = 5  # so that no two callbacks share a moment


class Handle:
    __slots__ = ("args", "callback", "context", "process")

    def __init__(self, process, callback, args, context):
        self.process = process
        self.callback = callback
        self.args = args
        self.context = copy_context() if context is None else context

    def cancel(self):
        self.callback = None


class Timeline:
    """Runs the callbacks of all processes, one at a time, in the order that they fall due."""

    def __init__(self):
        self.now = BEGINNING
        self.stepped = 0  # how far the wall clock has jumped ahead of the loops' own
        self.on_error = None
        self.processes = []
        self.queue = []
        self._order = itertools.count()
        self.current = None

    def add(self, when, handle):
        heapq.heappush(self.queue, (when, next(self._order), handle))
        return handle

    def step_the_clock(self, by):
        self.now, self.stepped = self.now + by, self.stepped + by
        for entries in (self.queue, *(process.backlog for process in self.processes)):
            entries[:] = [(when + by, *rest) for when, *rest in entries]

    def run(self, is_done, until):
        queue, clients = self.queue, connection._open
        try:
            while queue and queue[0][0] <= until and not is_done():
                entry = heapq.heappop(queue)
                when, _, handle = entry
                process = handle.process
                if handle.callback is None:
                    continue
                if process.frozen:
                    process.backlog.append(entry)
                    continue
                self.now = max(self.now, when) + _CALLBACK_MICROS
                self._call(process, handle)
        finally:
            asyncio._set_running_loop(None)
            self.current, connection._open = None, clients

    def _call(self, process, handle):
        if process is not self.current:
            self.current, connection._open = process, process.clients
            asyncio._set_running_loop(process)
        try:
            handle.context.run(handle.callback, *handle.args)
        except Exception as error:
            process.call_exception_handler({"message": "callback failed", "exception": error})
        if process.fuse:
            process.fuse -= 1
            if not process.fuse:
                process.on_fuse()

    def close(self):
        """Unwinds every task, dead processes' too, so that none is left to the collector."""
        self.on_error = lambda context: None
        for process in self.processes:
            process.fuse = 0
            process.thaw()
        while tasks := self._tasks_at_rest():
            for task in tasks:
                task.cancel()
        self.queue.clear()

    def _tasks_at_rest(self):
        self.run(lambda: self.queue[0][0] > self.now, math.inf)
        return [task for process in self.processes for task in process.tasks if not task.done()]


class Process(asyncio.AbstractEventLoop):
    """While it is frozen, none of its callbacks or timers run, and time goes on."""

    def __init__(self, timeline):
        self.timeline = timeline
        self.frozen = False
        self.backlog = []
        self.tasks = {}
        self.clients = []  # stands in for tarry's process-wide list
        self.fuse = 0  # callbacks left until `on_fuse`, which lets a fault fall between any two
        self.on_fuse = None
        timeline.processes.append(self)

    def thaw(self):
        self.frozen = False
        while self.backlog:
            heapq.heappush(self.timeline.queue, self.backlog.pop())

    def time(self):
        return (self.timeline.now - self.timeline.stepped - BEGINNING) / SECOND + 1000

    def call_soon(self, callback, *args, context=None):
        return self.timeline.add(self.timeline.now, Handle(self, callback, args, context))

    def call_later(self, delay, callback, *args, context=None):
        when = self.timeline.now + max(0, math.ceil(delay * SECOND))
        return self.timeline.add(when, Handle(self, callback, args, context))

    def call_at(self, when, callback, *args, context=None):
        return self.call_later(when - self.time(), callback, *args, context=context)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, **options):
        task = asyncio.Task(coro, loop=self, **options)
        self.tasks[task] = None
        task.add_done_callback(self._task_ended)
        return task

    def _task_ended(self, task):
        if not task._log_traceback:  # else kept, since the collector reports at no set time
            del self.tasks[task]

    def report_unseen_errors(self):
        for task in self.tasks:
            if task._log_traceback and not self.frozen:
                self.timeline.on_error({"message": "nobody saw it", "exception": task.exception()})

    def call_exception_handler(self, context):
        self.timeline.on_error(context)

    def get_debug(self):
        return False

    def get_task_factory(self):
        return None

    def set_task_factory(self, factory):
        pass

    def is_running(self):
        return True

    def is_closed(self):
        return False
