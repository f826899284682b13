"""One worker process, as the plugin sees it: passes on its messages, and says how it failed."""

import asyncio
import logging
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import msgspec

import nomad_gpu
from nomad_gpu.nvml import inflight
from nomad_gpu.nvml.inflight import CallTable, NvmlCall
from nomad_gpu.nvml.protocol import ATTACH_CALL, INIT_CALL, WAIT_CALL, WorkerMessage, WorkerPlan

NAME = "nomad-gpu-nvml-worker"  # an argument of the worker, so that `ps` shows what it is
CALL_TIMEOUT = 10.0  # seconds after which a call counts as hung

# Init may attach every GPU in one call, which takes seconds for each.
_LONGER_TIMEOUTS = {INIT_CALL: 60.0, WAIT_CALL: 30.0}
_CRASH_SIGNALS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT}
_LAUNCHER = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from nomad_gpu.nvml.worker import main; main(int(sys.argv[2]))"
)

log = logging.getLogger(__name__)
_decoder: msgspec.json.Decoder[WorkerMessage] = msgspec.json.Decoder(WorkerMessage)


def import_paths() -> list[str]:
    """With these, a child imports from exactly where the plugin does, however that was arranged."""
    return [*filter(None, sys.path), str(Path(nomad_gpu.__file__).parents[1])]


class WorkerFailure(NamedTuple):
    what: str  # completes "the worker ...": "hung", "crashed", "was killed" and so on
    calls: tuple[NvmlCall, ...] = ()  # the calls in flight that may have caused it


# Given a hung call and all calls in flight, says whether the worker may go on in spite of it.
HangPolicy = Callable[[NvmlCall, list[NvmlCall]], bool]


class WorkerProcess:
    def __init__(self, process: asyncio.subprocess.Process, table: CallTable) -> None:
        self._process = process
        self._table = table
        self._last_active = time.monotonic()
        self._stderr_tail = ""
        self._tolerated: set[NvmlCall] = set()  # calls that hang, but hold up nothing else
        self.pid = process.pid
        self.killed = False  # it was sent SIGKILL. If it is stuck in the kernel, it still exists
        self.blamed_gpus: set[int] = set()  # indexes of the GPUs that it is stuck on
        self.exited = asyncio.ensure_future(self._read_stderr_until_exit())

    @classmethod
    async def start(cls, plan: WorkerPlan) -> Self:
        table = CallTable.create()
        paths = import_paths()
        environment = dict(os.environ)
        environment.pop("NVML_MPS_DEVICE_ENUMERATION", None)  # would list MPS domains as GPUs
        try:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-I", "-S", "-c", _LAUNCHER, NAME, str(table.descriptor), *paths),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,  # Nomad waits for whoever holds the plugin's stderr
                pass_fds=[table.descriptor],
                env=environment,
                limit=2**24,
            )
        except BaseException:
            table.close()
            raise
        worker = cls(process, table)
        worker.send(plan)
        return worker

    def send(self, plan: WorkerPlan) -> None:
        if self._process.stdin and not self._process.stdin.is_closing():
            self._process.stdin.write(msgspec.json.encode(plan) + b"\n")

    def kill(self) -> None:
        if self._process.returncode is None:
            self.killed = True
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def is_stuck_on(self, index: int) -> bool:
        """Whether a tolerated call of this GPU's poller or event listener still hangs."""
        stuck = self._tolerated.intersection(self._table.calls())
        return any(call.entry in (index, inflight.listener_entry(index)) for call in stuck)

    async def watch(
        self, deliver: Callable[[WorkerMessage], None], tolerate: HangPolicy = lambda *_: False
    ) -> WorkerFailure | None:
        """Delivers the worker's messages until it exits, or hangs in a way that is not tolerated.

        Returns None if it exited by its own choice. However this ends, the worker is killed.
        """
        reading = asyncio.ensure_future(self._read_messages(deliver))
        try:
            while True:
                await asyncio.wait([reading], timeout=self._seconds_to_next_check())
                if reading.done():
                    reading.result()
                    return self._failure_at_exit()
                if failure := self._check_for_hang(tolerate):
                    return failure
        finally:
            reading.cancel()
            self._table.close()
            self.kill()

    async def _read_messages(self, deliver: Callable[[WorkerMessage], None]) -> None:
        assert self._process.stdout
        while (line := await self._process.stdout.readline()).endswith(b"\n"):
            self._last_active = time.monotonic()
            deliver(_decoder.decode(line))
        await asyncio.shield(self.exited)

    async def _read_stderr_until_exit(self) -> None:
        assert self._process.stderr
        while output := await self._process.stderr.read(8192):
            self._stderr_tail = (self._stderr_tail + output.decode(errors="replace"))[-2000:]
        await self._process.wait()

    def _seconds_to_next_check(self) -> float:
        """Waking costs CPU, so sleep until a call in flight, or one that begins now, times out."""
        deadlines = map(self._deadline, self._watched_calls())
        now = time.monotonic()
        return max(min([*deadlines, now + CALL_TIMEOUT]) - now, 0) + 0.25

    def _deadline(self, call: NvmlCall) -> float:
        # The driver attaches GPUs one at a time, so a call may be waiting for its turn.
        if call.name == ATTACH_CALL:
            return max(call.started, self._table.last_attached()) + CALL_TIMEOUT
        return call.started + _LONGER_TIMEOUTS.get(call.name, CALL_TIMEOUT)

    def _watched_calls(self) -> list[NvmlCall]:
        """The calls in flight, oldest first, less the hung ones that are already tolerated."""
        return [call for call in self._table.calls() if call not in self._tolerated]

    def _check_for_hang(self, tolerate: HangPolicy) -> WorkerFailure | None:
        now, calls = time.monotonic(), self._table.calls()
        self._tolerated &= set(calls)
        self.blamed_gpus = {call.entry for call in self._tolerated if call.polls_a_gpu}
        # A hung call may hold a lock that later ones wait for, so the oldest is to blame.
        for call in (call for call in self._watched_calls() if now > self._deadline(call)):
            behind_another_gpu = call.polls_a_gpu and bool(self.blamed_gpus)
            if call.polls_a_gpu:
                self.blamed_gpus.add(call.entry)
            if not tolerate(call, calls):
                return WorkerFailure("hung", () if behind_another_gpu else (call,))
            self._tolerated.add(call)
        if any(call.name != WAIT_CALL for call in self._watched_calls()):
            self._last_active = now
        return WorkerFailure("went silent") if now - self._last_active > 2 * CALL_TIMEOUT else None

    def _failure_at_exit(self) -> WorkerFailure | None:
        status = self._process.returncode or 0
        if not status:
            return None
        if self._stderr_tail:
            log.warning("last output of the NVML worker", extra={"output": self._stderr_tail})
        if -status not in _CRASH_SIGNALS:
            return WorkerFailure(f"exited with status {status}" if status > 0 else "was killed")
        # The waits for events are nearly always in flight, so any other call is a likelier cause.
        calls = self._watched_calls()
        likely = [call for call in calls if call.name != WAIT_CALL]
        return WorkerFailure("crashed", tuple(likely or calls[:1]))
