"""Looks at every GPU once a period, and reports what is new."""

import math
import time
from collections.abc import Callable

from nomad_gpu.errors import Error
from nomad_gpu.gpu.records import Driver, Sample, Trouble
from nomad_gpu.nvml import board, describe
from nomad_gpu.nvml.board import Board
from nomad_gpu.nvml.caller import Caller, NvmlError
from nomad_gpu.nvml.card import Card
from nomad_gpu.nvml.events import Events
from nomad_gpu.nvml.protocol import Message, Plan, Report, Scan
from nomad_gpu.nvml.readings import Handle
from nomad_gpu.nvml.rounds import Rounds

NO_GPUS = "the driver lists no GPUs; look for NVRM in dmesg"
STILL_READING = Trouble("the GPU is very slow to answer; look in dmesg")

_FIRST_LOOK_SECONDS = 45.0


class Watcher:
    def __init__(self, calls: Board, plan: Plan, send: Callable[[Message], None]) -> None:
        self.plan = plan
        self._board = calls
        self._send = send
        self.system = self._caller(board.SYSTEM)
        self._events = Events(self._caller(board.EVENTS), send)
        self._cards: list[Card] = []
        self._rounds = Rounds()
        self._driver = Driver()
        self._scan: Scan | None = None
        self._sent: dict[int, Sample] = {}
        self._scan_at = self._processes_at = -math.inf
        self._refresh = 0

    def report(self) -> None:
        """Take one look, and send what it found."""
        plan, now = self.plan, time.monotonic()
        if now >= self._scan_at:
            self._scan_at = now + plan.scan_period
            self._count()
        with_processes = plan.trial is not None or plan.refresh != self._refresh
        if plan.process_period and now >= self._processes_at:
            with_processes, self._processes_at = True, now + plan.process_period
        self._refresh = plan.refresh
        cards = [
            card
            for card in self._cards
            if card.index not in plan.quarantined and plan.trial in (None, card.index)
        ]
        self._rounds.visit(cards, lambda card: card.look(plan, with_processes=with_processes))
        # Islands are settled by the first scan, so it is worth waiting for all of it.
        while not self._scan and any(card.busy for card in cards):
            if plan.trial is None and time.monotonic() > now + _FIRST_LOOK_SECONDS:
                break
            time.sleep(0.05)
        self._send(self._collect(cards, plan))
        self._events.start()

    def _count(self) -> None:
        try:
            count = min(self.system.call("nvmlDeviceGetCount"), board.MAX_GPUS)
        except NvmlError as error:
            if self._cards:
                return  # each card will speak for itself
            raise Error(f"the driver cannot list its GPUs ({error}); look in dmesg") from None
        if not count:
            raise Error(NO_GPUS)
        if self._cards and count != len(self._cards):
            raise SystemExit  # indexes have moved: a new worker starts from scratch
        self._driver = describe.driver(self.system)
        self._events.open()
        self._cards = self._cards or [
            Card(index, self._caller(index), self._events, self._peers) for index in range(count)
        ]

    def _collect(self, cards: list[Card], plan: Plan) -> Report:
        samples, troubles = {}, dict(plan.quarantined)
        for card in cards:
            sample, gpu = card.sample, card.gpu
            if trouble := card.trouble or (None if gpu else STILL_READING):
                troubles[card.index] = trouble
            elif gpu and sample and sample is not self._sent.get(card.index):
                samples[gpu.uuid] = self._sent[card.index] = sample
        before, gpus = self._scan, tuple(gpu for card in cards if (gpu := card.gpu))
        self._scan = Scan(self._driver, gpus)
        return Report(None if self._scan == before else self._scan, samples, troubles, plan.refresh)

    def _peers(self) -> dict[str, Handle]:
        return {card.uuid: card.handle for card in self._cards if card.uuid and not card.trouble}

    def _caller(self, slot: int) -> Caller:
        return Caller(self._board, slot, lambda *call: call in self.plan.avoided)
