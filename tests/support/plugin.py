"""Drives the plugin's executable over gRPC as Nomad does, and checks every message as it would."""

import json
import os
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import msgpack
import psutil

from nomad_gpu import executables
from nomad_gpu.errors import Error
from nomad_gpu.node import client
from nomad_gpu.nomad.main import COOKIE, COOKIE_VARIABLE
from nomad_gpu.nomad.proto import base_pb2, controller_pb2, device_pb2
from nomad_gpu.pool.ids import is_share
from tests.support.client_state import Allocation, ClientState
from tests.support.processes import alive, cli
from tests.support.waiting import until

TIMEOUT = 90  # seconds. Only a test that fails waits this long
POLL_CALL = "nvmlDeviceGetFieldValues"  # made once in each poll of a GPU, idle or not
NOT_HELD = "0 #"  # the stat `Held`, which even a GPU with no readings has

_UNITS = {"", "MiB", "W", "MHz", "MB/s"}
# The plugin looks for state.db among its parent's open files, so each plugin gets a parent of its
# own. That parent passes on the plugin's exit status once it has read a line. If the tests die, it
# reads none and exits, and the plugin follows it.
_PARENT = 'exec 9< "$2"; "$1" 9<&- & exec > /dev/null 2>&1; read line && wait $!'


class Stream:
    """Keeps a stream's first and latest messages, and when the latest came."""

    def __init__(self, call, check):
        self.first = self.latest = self.arrived = self.problem = None
        self.count = 0
        self.watchers = []
        threading.Thread(target=self._read, args=(call, check), daemon=True).start()

    def _read(self, call, check):
        try:
            for message in call:
                arrived = time.monotonic()
                check(message)
                if not self.count:
                    self.first = message
                self.count += 1
                self.arrived, self.latest = arrived, message
                for watcher in self.watchers:
                    watcher(message)
            self.problem = "the stream ended"
        except (grpc.RpcError, AssertionError) as error:
            self.problem = error

    def get(self):
        until(lambda: self.problem or self.latest is not None, TIMEOUT)
        assert not self.problem
        return self.latest


class Plugin:
    """A plugin process, and the part of a Nomad client that talks to it."""

    def __init__(self, directory, sandbox, environment=None, base_settings=None):
        self.base_settings = base_settings or {}
        self.sandbox = sandbox
        self.machine = sandbox.machine
        self.directory = directory
        self.state_dir = directory / "state"
        self.log_file = directory / "plugin.log"
        self.client_state = ClientState(directory / "state.db")
        self.environment = os.environ | {COOKIE_VARIABLE: COOKIE} | (environment or {})
        if self.machine:
            self.environment |= self.machine.environment()
        self.process = self.fingerprints = self.stats = self.channel = self._parent = None

    # The process

    def launch(self, *, holders_known=True):
        """Returns after the handshake."""
        self.close()
        held_open = self.client_state.path if holders_known else os.devnull
        command = ["/bin/sh", "-c", _PARENT, "sh", executables.find(executables.PLUGIN), held_open]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with self.log_file.open("ab") as log:
            self._parent = self.sandbox.run(
                subprocess.Popen, command, stderr=log, env=self.environment, **pipes
            )
        self.handshake = self._parent.stdout.readline().decode()
        assert self.handshake, self.log_file.read_text()
        (self.process,) = psutil.Process(self._parent.pid).children()
        self.channel = grpc.insecure_channel(f"unix:{self.handshake.split('|')[3]}")
        return self

    def start(self, interval=0.25, *, holders_known=True, wait=True, **settings):
        """Launches and configures the plugin, and opens both streams.

        `interval` is that of the stats, in seconds. Without `holders_known` the plugin finds no
        state.db, as under an agent in dev mode. Without `wait` this returns at the first
        Fingerprint message, though GPUs may have yet to be read.
        """
        self.settings = {"interval": interval, "holders_known": holders_known, **settings}
        self.launch(holders_known=holders_known).configure(**settings)
        self.fingerprints = Stream(self.call(device_pb2, "Fingerprint"), check_fingerprint)
        self.fingerprints.get()
        period = {"seconds": int(interval), "nanos": int(interval % 1 * 1e9)}
        self.stats = Stream(self.call(device_pb2, "Stats", collection_interval=period), check_stats)
        if wait:
            self.wait_for(self._has_discovered)
        return self

    def _has_discovered(self):
        """Whether it serves and has told Nomad of every GPU, or has a reason not to serve."""
        if self.ids and "not-read" not in self.codes.values():
            return True
        try:
            status = self.status()
        except Error:  # the control socket is not open yet
            return False
        return not status.devices if status.mode == "serving" else status.mode != "starting"

    def shut_down(self):
        """Returns the exit status."""
        self.call(controller_pb2, "Shutdown")
        return self._wait_for_exit()

    def restart(self, **changes):
        """With these changes to the arguments of the last `start`."""
        self.shut_down()
        return self.start(**self.settings | changes)

    def reboot(self, meanwhile=lambda: None, **changes):
        """As `restart`, but as if the machine had booted in between. Allocations outlive that."""
        self.shut_down()
        for path in self.state_dir.glob("*.json"):
            path.write_text(json.dumps(json.loads(path.read_text()) | {"boot_id": "an old one"}))
        self.machine.clear_log()
        meanwhile()
        return self.start(**self.settings | changes)

    def kill_and_restart(self, **changes):
        """As `restart`, but the plugin gets no chance to store anything."""
        socket_directory = self.handshake.split("|")[3].removesuffix("/plugin")
        self.process.kill()
        self.close()
        shutil.rmtree(socket_directory)
        return self.start(**self.settings | changes)

    def close(self):
        if self.process:
            with suppress(psutil.NoSuchProcess):
                self.process.terminate()
        if self._parent:
            self._wait_for_exit()
        if self.channel:
            self.channel.close()
        self.process = self.channel = self._parent = None

    def _wait_for_exit(self):
        try:
            if self._parent.returncode is None:
                self._parent.communicate(b"\n", TIMEOUT)
        except subprocess.TimeoutExpired:
            self.process.kill()
            raise
        return self._parent.returncode

    @property
    def workers(self):
        return [child for child in self.process.children() if alive(child)]

    # What Nomad's client does

    def call(self, module, name, **fields):
        (service,) = module.DESCRIPTOR.services_by_name.values()
        method = service.methods_by_name[name]
        kind = self.channel.unary_stream if method.server_streaming else self.channel.unary_unary
        request = getattr(module, method.input_type.name)(**fields)
        return kind(
            f"/{service.full_name}/{name}",
            type(request).SerializeToString,
            getattr(module, method.output_type.name).FromString,
        )(request, timeout=None if method.server_streaming else TIMEOUT)

    def configure(self, **settings):
        config = {"state_dir": str(self.state_dir), **self.base_settings, **settings}
        self.call(base_pb2, "SetConfig", msgpack_config=msgpack.packb(config))

    def place(self, *ids, **fields):
        """Stores an allocation of these IDs, whose task has yet to start."""
        group_of = {
            device.id: (group.device_type, group.device_name)
            for group in self.groups.values()
            for device in group.devices
        }
        devices = {}
        for device_id in ids:
            devices.setdefault(group_of.get(device_id, ("gpu", "unlisted")), []).append(device_id)
        self.client_state.add(allocation := Allocation(devices, **fields))
        return allocation

    def start_task(self, allocation):
        """Calls Reserve and returns the response.

        The first call for an allocation decides: the response is stored, or the allocation ends.
        """
        try:
            response = self.call(device_pb2, "Reserve", device_ids=allocation.device_ids)
        except grpc.RpcError:
            if allocation.reserved_env is None:
                self.end(allocation)
            raise
        assert response.HasField("container_res")
        if allocation.reserved_env is None:
            allocation.reserved_env = dict(response.container_res.envs)
            self.client_state.save()
        return response.container_res

    def start_task_in_background(self, allocation):
        """The future of `start_task`, for a Reserve that is expected to wait."""
        thread = ThreadPoolExecutor(1)
        future = thread.submit(self.start_task, allocation)
        thread.shutdown(wait=False)
        return future

    def run(self, *ids, **fields):
        """Places an allocation and starts its task. Returns the allocation."""
        self.start_task(allocation := self.place(*ids, **fields))
        return allocation

    def end(self, allocation):
        self.client_state.remove(allocation)

    def reserve(self, *ids):
        """Reserve's response, for the allocation that has exactly these IDs or else a new one."""
        known = (entry for entry in self.client_state.allocations if entry.device_ids == list(ids))
        return self.start_task(next(known, None) or self.place(*ids))

    # What Nomad has been told

    @property
    def groups(self):
        """By "TYPE/NAME"."""
        groups = self.fingerprints.get().device_group
        return {f"{group.device_type}/{group.device_name}": group for group in groups}

    @property
    def ids(self):
        return [device.id for device in devices_in(self.fingerprints.get())]

    @property
    def healthy(self):
        return {device.id for device in devices_in(self.fingerprints.get()) if device.healthy}

    @property
    def unhealthy(self):
        """The description of each unhealthy device, by ID."""
        devices = devices_in(self.fingerprints.get())
        return {device.id: device.health_description for device in devices if not device.healthy}

    @property
    def codes(self):
        """The reason codes that end each of those descriptions, by ID."""
        return {key: text.rpartition(" [")[2][:-1] for key, text in self.unhealthy.items()}

    def ever_unhealthy(self):
        """A set that gains the ID of every device that is unhealthy now or in a later message."""
        seen = set()
        self.fingerprints.watchers.append(lambda _: seen.update(self.unhealthy))
        seen.update(self.unhealthy)
        return seen

    def attributes(self, group=None):
        """Those of this group, or of the only one. A value that has a unit comes as a pair."""
        (chosen,) = [self.groups[group]] if group else self.groups.values()
        values = {}
        for key, attribute in chosen.attributes.items():
            value = getattr(attribute, attribute.WhichOneof("value"))
            values[key] = (value, attribute.unit) if attribute.unit else value
        return values

    def readings(self, device_id):
        """A device's stats, as `nomad node status -stats` words them."""
        for group in self.stats.get().groups:
            if device_id in group.instance_stats:
                stats = group.instance_stats[device_id].stats.attributes
                return {name: _render(value) for name, value in stats.items()}
        return {}

    # What an operator sees

    def cli(self, *arguments):
        return cli(*arguments, "--state-dir", self.state_dir)

    def status(self):
        return client.ask(self.state_dir, client.GetStatus(), TIMEOUT).status

    @property
    def degraded(self):
        """The reason codes of each degraded device, by UUID."""
        return {
            device.uuid: ",".join(reason.code for reason in device.degraded)
            for device in self.status().devices
            if device.degraded
        }

    @property
    def log(self):
        whole_lines = self.log_file.read_text().split("\n")[:-1]
        return [json.loads(line) for line in whole_lines]

    def logged(self, text="", **fields):
        """The lines of the log that contain this text and have these fields."""
        lines = (line for line in self.log if fields.items() <= line.items())
        return [line for line in lines if text in json.dumps(line)]

    # Waiting

    def wait_for(self, condition):
        """The condition's first true value. A timeout shows the plugin's state and log."""
        try:
            return until(condition, TIMEOUT)
        except AssertionError as error:
            error.add_note(f"Unhealthy: {self.fingerprints.problem or self.unhealthy}")
            error.add_note(f"The plugin's log ends:\n{self.log_file.read_text()[-3000:]}")
            raise

    def wait_until_healthy(self, ids=None):
        """Until exactly these devices are healthy. The default is every GPU of the machine."""
        expected = set(self.machine.uuids if ids is None else ids)
        self.wait_for(lambda: self.healthy == expected)

    def wait_for_polls(self, count=3, gpu=0):
        """Until this GPU has been polled so many more times.

        A test that something does not happen waits for this, and not for the clock.
        """
        goal = self.machine.calls(gpu)[POLL_CALL] + count
        self.wait_for(lambda: self.machine.calls(gpu)[POLL_CALL] >= goal)


def devices_in(fingerprint):
    return [device for group in fingerprint.device_group for device in group.devices]


def _render(value):
    if value.HasField("string_val"):
        return value.string_val.value
    total = f" / {value.int_denominator_val.value}" if value.HasField("int_denominator_val") else ""
    return f"{value.int_numerator_val.value}{total} {value.unit}"


def check_fingerprint(message):
    keys = [(group.vendor, group.device_type, group.device_name) for group in message.device_group]
    ids = [device.id for device in devices_in(message)]
    assert all(map(all, keys))
    assert all(device_id and "," not in device_id for device_id in ids)
    assert len(set(keys)) == len(keys)
    assert len(set(ids)) == len(ids)
    for group in message.device_group:
        for device in group.devices:
            explained = bool(device.health_description)
            assert explained != device.healthy or (explained and is_share(device.id))
        for attribute in group.attributes.values():
            kind = attribute.WhichOneof("value")
            assert kind
            assert attribute.unit in (_UNITS if kind in ("int_val", "float_val") else {""})


def check_stats(message):
    for group in message.groups:
        for stats in group.instance_stats.values():
            assert stats.timestamp.seconds > 0
            assert stats.stats.attributes
            for value in (stats.summary, *stats.stats.attributes.values()):
                assert value.HasField("string_val") != value.HasField("int_numerator_val")
