"""Copies the task's stdout or stderr to ours, each byte once, and says what was lost.

Nomad's `follow` never ends, so the log is read again and again from an offset. That offset counts
only the files that remain, and Nomad deletes the oldest without a word. So each read begins one
byte early, and its first frame shows whether the offset still means what it did.
"""

import os
import select
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from functools import partial
from http import HTTPStatus
from itertools import chain
from queue import Queue
from threading import Event, Thread

from nomad_gpu.api.run_models import LogFrame
from nomad_gpu.api.runs import RunClient
from nomad_gpu.api.transport import StatusError
from nomad_gpu.cluster.run.request import MAIN
from nomad_gpu.errors import Error

STREAMS = {"stdout": 1, "stderr": 2}  # with their file descriptors
_MAX_WAITING_FRAMES = 4096  # of 64 KiB each. They wait for a slow reader, such as a pager
_FLUSH_SECONDS = 0.25  # Nomad writes a log out every 0.1 s
_GONE_SECONDS = 5  # a server also answers 404 while it has no connection to the node
_QUIET_SECONDS = 10  # a log that cannot be read for less than this is not worth a word


class LogReader:
    def __init__(
        self,
        frames_from: Callable[[int], Generator[LogFrame, None, None]],
        deliver: Callable[[bytes], None],
        on_gap: Callable[[], None],
    ) -> None:
        self._frames_from, self._deliver, self._on_gap = frames_from, deliver, on_gap
        self._sizes: dict[int, int] = {}  # what has been read of each file that remains, by number
        self._last = -1  # the number of the newest file that has been read

    def read(self) -> bool:
        """Delivers what is new, and returns whether there was anything."""
        while self._sizes:
            with closing(self._frames_from(sum(self._sizes.values()) - 1)) as frames:
                first, position = next(frames, None), self._sizes[self._last] - 1
                if (
                    first
                    and _number(first) == self._last
                    and position < first.offset <= position + len(first.data)
                ):
                    first.data = first.data[1:]
                    return self._take(chain([first], frames))
            self._forget_deleted_files()
        with closing(self._frames_from(0)) as frames:
            return self._take(frames)

    def _forget_deleted_files(self) -> None:
        with closing(self._frames_from(0)) as frames:
            first = next(frames, None)
        if not first or _number(first) <= min(self._sizes):
            raise Error("the log is shorter than it was")
        self._sizes = {key: size for key, size in self._sizes.items() if key >= _number(first)}
        if not self._sizes and _number(first) == self._last + 1:
            self._on_gap()  # the end of the last file may not have been read

    def _take(self, frames: Iterable[LogFrame]) -> bool:
        is_new = False
        for frame in (frame for frame in frames if frame.data):
            if (number := _number(frame)) > self._last + 1:
                self._sizes.clear()
                self._on_gap()
            self._last, is_new = number, True
            self._sizes[number] = self._sizes.get(number, 0) + len(frame.data)
            self._deliver(frame.data)
        return is_new


class MarkFilter:
    """Takes out the mark with which launch.sh may end a container's output."""

    def __init__(self, allocation_id: str) -> None:
        self._mark = f"\x1b_{allocation_id}\x1b\\\n".encode()
        self.held = b""  # it may be the start of the mark

    def passing(self, data: bytes) -> bytes:
        data = (self.held + data).replace(self._mark, b"")
        sizes = range(len(self._mark) - 1, 0, -1)
        end = len(data) - next((size for size in sizes if data.endswith(self._mark[:size])), 0)
        self.held = data[end:]
        return data[:end]


class LogCopier:
    """Reads on one thread and writes on another, so that a slow reader of ours loses nothing."""

    def __init__(
        self,
        nomad: RunClient,
        allocation_id: str,
        name: str,
        say: Callable[[str], None],
        on_end: Callable[[OSError | None], None],
    ) -> None:
        """`on_end` is called once all has been written, or with the error that prevents it."""
        self._name, self._say, self._on_end = name, say, on_end
        self._filter = MarkFilter(allocation_id)
        frames_from = partial(nomad.log, allocation_id, MAIN, name)
        self._waiting = Queue[bytes | str | None](_MAX_WAITING_FRAMES)  # text is for `say`
        gap = f"some of {name} was lost here: the node deleted it before it was read"
        self._reader = LogReader(frames_from, self._waiting.put, lambda: self._waiting.put(gap))
        self._task_ended, self._patience = Event(), 0.0
        self._read_at, self._has_complained = time.monotonic(), False
        for work in (self._read, self._write):
            Thread(target=work, daemon=True).start()

    def finish(self, patience: float) -> None:
        """The task has ended. If the node does not answer, try for `patience` seconds."""
        self._patience = patience
        self._task_ended.set()

    def _read(self) -> None:
        pause = 0.0
        while not self._task_ended.wait(pause):
            try:
                is_busy = self._read_once()
            except Error:
                is_busy = False
            pause = 0.1 if is_busy else min(pause + 0.1, 1.0)
        if problem := self._read_the_rest():
            self._waiting.put(f"the end of {self._name} may be lost: {problem}")
        self._waiting.put(None)

    def _read_once(self) -> bool:
        """It reports a failure that lasts, which would look like a command that prints nothing."""
        try:
            is_new = self._reader.read()
        except Error as error:
            if time.monotonic() - self._read_at >= _QUIET_SECONDS and not self._has_complained:
                self._waiting.put(f"cannot read {self._name} ({error}); this keeps trying")
                self._has_complained = True
            raise
        self._read_at, self._has_complained = time.monotonic(), False
        return is_new

    def _read_the_rest(self) -> str | None:
        """What kept it from the end of the log, if anything."""
        time.sleep(_FLUSH_SECONDS)
        failing_since = None
        while True:
            try:
                # A read that breaks off can look complete, so only an empty one is the last.
                if not self._read_once():
                    return None
                failing_since = None
            except Error as error:
                failing_since = failing_since or time.monotonic()
                is_gone = isinstance(error, StatusError) and error.status == HTTPStatus.NOT_FOUND
                patience = min(self._patience, _GONE_SECONDS) if is_gone else self._patience
                if time.monotonic() - failing_since >= patience:
                    return "the node no longer has it" if is_gone else f"cannot read it ({error})"
                time.sleep(0.5)

    def _write(self) -> None:
        try:
            while (item := self._waiting.get()) is not None:
                if isinstance(item, str):
                    self._say(item)
                else:
                    write_all(STREAMS[self._name], self._filter.passing(item))
            write_all(STREAMS[self._name], self._filter.held)
        except OSError as error:
            self._on_end(error)
        else:
            self._on_end(None)


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        select.select([], [descriptor], [])  # another program may have made it non-blocking
        data = data[os.write(descriptor, data) :]


def _number(frame: LogFrame) -> int:
    return int(frame.file.rpartition(".")[2])
