"""Listens for Xids and the other events that bear on health."""

import ctypes
import threading
import time
from collections.abc import Callable

from nomad_gpu.gpu import records
from nomad_gpu.gpu.records import Event
from nomad_gpu.nvml.caller import Caller, Code
from nomad_gpu.nvml.readings import Handle

_WANTED = (
    records.EVENT_XID
    | records.EVENT_DOUBLE_BIT_ECC
    | records.EVENT_UNAVAILABLE
    | records.EVENT_RECOVERY_ACTION
)
_NO_INSTANCE = 0xFFFFFFFF
_WAIT_MS = 5000  # well within the supervisor's deadline for a call


class Events:
    def __init__(self, nvml: Caller, send: Callable[[Event], None]) -> None:
        self._nvml = nvml
        self._send = send
        self._set: Handle = None
        # By address, because the handle of a GPU that has just failed may give no UUID.
        self._uuids: dict[int | None, str] = {}
        self._registered: set[int | None] = set()
        self._thread = threading.Thread(target=self._listen, name="events", daemon=True)

    def open(self) -> None:
        """Safe to repeat, as are `register` and `start`."""
        if self._set is None:
            self._set = self._nvml.ask("nvmlEventSetCreate")

    def register(self, nvml: Caller, handle: Handle, uuid: str) -> bool:
        """Whether this GPU's events are now heard."""
        address = _address(handle)
        if self._set is not None and address not in self._registered:
            self._uuids[address] = uuid
            # Asking for one kind that the GPU lacks would register none.
            if wanted := (nvml.ask("nvmlDeviceGetSupportedEventTypes", handle) or 0) & _WANTED:
                nvml.ask("nvmlDeviceRegisterEvents", handle, wanted, self._set)
                if not nvml.code:
                    self._registered.add(address)
        return address in self._registered

    def forget(self, handle: Handle) -> None:
        """Have the next `register` do its work again, as it must after a GPU's reset."""
        self._registered.discard(_address(handle))

    def start(self) -> None:
        if self._registered and self._thread.ident is None:
            self._thread.start()

    def _listen(self) -> None:
        while True:
            event = self._nvml.ask("nvmlEventSetWait_v2", self._set, _WAIT_MS)
            if event is None:
                # Errors, and even timeouts, can come back at once.
                time.sleep(0.005 if self._nvml.code == Code.TIMEOUT else 0.1)
            elif uuid := self._uuids.get(_address(event.device)):
                instances = event.gpuInstanceId, event.computeInstanceId
                scope = (None if number == _NO_INSTANCE else number for number in instances)
                self._send(Event(uuid, event.eventType, event.eventData, *scope))


def _address(handle: Handle) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value
