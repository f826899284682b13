"""Follows a submitted job to its end, as if it were the command itself.

Whatever waits for Nomad has a thread of its own, and posts its news to the main thread. That one
makes every decision, and so can always answer Ctrl-C.
"""

import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from queue import SimpleQueue
from threading import Thread

from nomad_gpu.api.run_models import RunAllocation
from nomad_gpu.api.runs import RunClient
from nomad_gpu.cluster.run import outcome, terminal, watch, watchdog
from nomad_gpu.cluster.run.logs import STREAMS, LogCopier
from nomad_gpu.cluster.run.outcome import NOT_RUN, Outcome
from nomad_gpu.cluster.run.request import MAIN, SILENCE_SECONDS, Request
from nomad_gpu.cluster.run.waiting import Narrator
from nomad_gpu.errors import Error

_STOP_SECONDS = 3  # after this, the watchdog alone sees to the stop
_VERDICT_SECONDS = 3  # for Nomad to say whether it was what ended a terminal's command


class Follower:
    def __init__(
        self, nomad: RunClient, request: Request, ram_mib: int, say: Callable[[str], None]
    ) -> None:
        self._nomad, self._request, self._ram_mib, self._say = nomad, request, ram_mib, say
        self._news = SimpleQueue[Callable[[], None]]()
        self._narrator = Narrator(nomad, request, say)
        self._terminal_mode = ExitStack()
        self._copiers: list[LogCopier] = []
        self._stopper: Thread | None = None
        self._outcome: Outcome | None = None
        self._has_started = False
        self._last_signal: int | None = None
        self._open_streams = 0

    def follow(self) -> int:
        """The exit status. If Ctrl-C ended the command, this process dies of SIGINT too."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda got, _: self._post(self._on_signal, got))
        threading.excepthook = lambda crash: self._post(_raise, crash.exc_value)
        self._start(self._watch)
        self._start(self._narrator.narrate)
        with self._terminal_mode:
            while not self._outcome or self._open_streams:
                self._news.get()()
        self._narrator.stop()
        if self._outcome.words:
            self._say(self._outcome.words)
        self._stop_job().join(_STOP_SECONDS)
        if (self._last_signal, self._outcome.status) == (signal.SIGINT, outcome.INTERRUPTED):
            # After a mere exit with that status, a shell would go on with its loop or script.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)
        return self._outcome.status

    def _post(self, handler: Callable[..., None], *arguments: object) -> None:
        self._news.put(partial(handler, *arguments))

    def _start(self, work: Callable[..., None], *arguments: object) -> Thread:
        thread = Thread(target=work, args=arguments, daemon=True)
        thread.start()
        return thread

    def _watch(self) -> None:
        try:
            for allocation in watch.changes(self._nomad, self._request.job_id, self._say):
                self._post(self._on_change, allocation)
        except watch.EndedError as error:
            self._post(self._end, Outcome(NOT_RUN, str(error)))

    def _on_change(self, allocation: RunAllocation | None) -> None:
        self._narrator.allocation = allocation
        if not allocation or self._outcome:
            return
        if outcome.has_started(allocation) and not self._has_started:
            self._has_started = True
            self._narrator.stop(started_on=allocation.node_name)
            self._attach(allocation)
        if outcome.must_stop(allocation):
            self._stop_job()
        if end := outcome.of(
            allocation, self._request, self._ram_mib, interrupted=bool(self._last_signal)
        ):
            self._end(end, patience=SILENCE_SECONDS if allocation.task(MAIN).is_dead else 0)

    def _attach(self, allocation: RunAllocation) -> None:
        if self._request.pty:
            self._terminal_mode.enter_context(terminal.raw_mode())
            self._start(self._use_terminal, allocation.id)
            return
        for name in STREAMS:
            on_end = partial(self._post, self._on_stream_end, name)
            self._copiers.append(LogCopier(self._nomad, allocation.id, name, self._say, on_end))
            self._open_streams += 1

    def _use_terminal(self, allocation_id: str) -> None:
        try:
            end = Outcome(terminal.attach(self._nomad, self._request, allocation_id))
        except Error as error:
            end = Outcome(NOT_RUN, f"the terminal was lost: {error}")
        if end.status in (NOT_RUN, 128 + signal.SIGKILL):
            time.sleep(_VERDICT_SECONDS)
        self._post(self._end, end)

    def _on_stream_end(self, name: str, error: OSError | None) -> None:
        if isinstance(error, BrokenPipeError):  # as in `run ... | head`
            self._leave(Outcome(128 + signal.SIGPIPE))
        elif error:
            self._leave(Outcome(NOT_RUN, f"cannot write {name} ({error.strerror}), so it is lost"))
        else:
            self._open_streams -= 1

    def _on_signal(self, number: int) -> None:
        is_second, self._last_signal = bool(self._last_signal), number
        if self._outcome:
            self._leave(Outcome(128 + number, "the rest of the output was not read"))
        elif is_second or (self._request.pty and self._has_started):
            self._leave(Outcome(128 + number, "left; the job is stopped in the background"))
        else:
            self._narrator.stop()
            self._stop_job()
            self._say(f"stopping {self._request.job_id}; Ctrl-C again leaves without waiting")

    def _end(self, end: Outcome, patience: float = 0) -> None:
        """The command is over. Its output may still have to be read."""
        if not self._outcome:
            self._outcome = end
            self._stop_job()
            for copier in self._copiers:
                copier.finish(patience)

    def _leave(self, end: Outcome) -> None:
        self._outcome, self._open_streams = end, 0

    def _stop_job(self) -> Thread:
        """Also after a good end, so that nothing can place the job again."""
        if not self._stopper:
            self._stopper = self._start(watchdog.stop_job, self._nomad, self._request.job_id)
        return self._stopper


def _raise(error: BaseException) -> None:
    """So that a thread's crash ends the client, which would otherwise wait for its news."""
    raise error
