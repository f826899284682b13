"""A GPU node, through a shell on it."""

import json
import re
import time
import uuid
from functools import cached_property
from shlex import join, quote

import testinfra

_PLUGIN = re.compile(r"/\.?(nomad-device-nvidia|nvidia-gpu)(-wrapped)?$")
_WORKER = "nomad-gpu-nvml-worker"

# Takes the same variables as `nomad`, which is too slow to start for polling an emulated machine.
_CURL = (
    'echo "X-Nomad-Token: ${NOMAD_TOKEN-}" | curl --silent --show-error --fail-with-body -H @- '
    '${NOMAD_CACERT:+--cacert "$NOMAD_CACERT"} '
    '${NOMAD_CLIENT_CERT:+--cert "$NOMAD_CLIENT_CERT" --key "$NOMAD_CLIENT_KEY"} '
    '"${NOMAD_ADDR:-http://127.0.0.1:4646}"/v1/'
)


class Node:
    def __init__(self, host, options):
        self.host = host
        self.options = options
        self.modules = options.kernel_modules.split(",")
        self._jobs = []

    def until(self, condition, what):
        """The condition's first true value. A command that fails counts as "not yet"."""
        deadline = time.monotonic() + self.options.patience
        while True:
            began = time.monotonic()
            try:
                if result := condition():
                    return result
            except AssertionError as failure:
                result = failure
            assert time.monotonic() < deadline, f"gave up waiting for {what}; last saw {result}"
            # On an emulated machine, asking takes time from whatever is awaited.
            time.sleep(min(1 + 2 * (time.monotonic() - began), 4))

    def unit(self, name, unit="nomad"):
        return self.host.check_output("systemctl show --value --property=%s %s", name, unit)

    def log(self):
        """The agent's log since it last started."""
        run = self.unit("InvocationID")
        return self.host.check_output("journalctl -o cat _SYSTEMD_INVOCATION_ID=%s", run)

    def plugins(self):
        """The parent of each plugin process, by the plugin's process ID."""
        return self._processes(_PLUGIN.search)

    def workers(self):
        return self._processes(lambda command: _WORKER in command.split())

    def nomad_gpu(self, *arguments):
        arguments = (*arguments, "--state-dir", self.options.state_dir)
        return self.host.check_output("nomad-gpu" + " %s" * len(arguments), *arguments)

    def status(self):
        """The node's record, as the scheduler sees it."""
        return self.until(lambda: self._api(f"node/{self._id}"), "Nomad to answer")

    def gpus(self, status=None):
        """Nomad's records of the devices, by ID."""
        groups = (status or self.status())["NodeResources"].get("Devices") or []
        nvidia = (group for group in groups if group["Vendor"] == "nvidia")
        return {gpu["ID"]: gpu for group in nvidia for gpu in group["Instances"]}

    def wait_for_gpus(self, *, healthy=True):
        """The node's status, once it has GPUs and all of them are in this condition."""

        def reached():
            status = self.status()
            gpus = self.gpus(status)
            assert {gpu["Healthy"] for gpu in gpus.values()} == {healthy}, gpus
            return status

        return self.until(reached, f"{'healthy' if healthy else 'unhealthy'} GPUs")

    def device_node(self, uuid):
        """The GPU's own node in /dev, as the kernel module has it."""
        file = self.host.check_output("grep -l %s /proc/driver/nvidia/gpus/*/information", uuid)
        minor = re.search(r"Device Minor:\s*(\d+)", self.host.file(file).content_string)[1]
        return f"/dev/nvidia{minor}"

    def unload_driver(self):
        return self.host.run("rmmod" + " %s" * len(self.modules), *self.modules)

    def load_driver(self):
        for module in reversed(self.modules):
            self.host.check_output("modprobe %s", module)

    def driver_is_loaded(self):
        return self.host.file(f"/sys/module/{self.modules[-1]}").exists

    def start_job(self, driver, script, *, gpu=True, device="nvidia/gpu", **config):
        """Submits a shell script for this node, and returns the job's name."""
        status = self.wait_for_gpus()
        name = f"nomad-gpu-test-{uuid.uuid4().hex[:8]}"
        config |= {"command": "/bin/sh", "args": ["-c", script]}
        if driver == "docker":
            config |= {"image": self.options.image, "network_mode": "none"}
        devices = [{"Name": device, "Count": 1}] if gpu else []
        resources = {"CPU": 100, "MemoryMB": 128, "Devices": devices}
        task = {"Name": "main", "Driver": driver, "Config": config, "Resources": resources}
        task["KillSignal"] = "SIGKILL"  # a container's first process would ignore SIGTERM
        group = {
            "Name": "main",
            "RestartPolicy": {"Attempts": 0, "Mode": "fail"},
            "ReschedulePolicy": {"Attempts": 0, "Unlimited": False},
            "Tasks": [task],
        }
        job = {
            "ID": name,
            "Type": "batch",
            "Datacenters": [status["Datacenter"]],
            "NodePool": status.get("NodePool"),
            "Constraints": [
                {"LTarget": "${node.unique.id}", "Operand": "=", "RTarget": status["ID"]}
            ],
            "TaskGroups": [group],
        }
        self._request("jobs", "POST", {"Job": job})
        self._jobs.append(name)
        return name

    def run_job(self, driver, script, **options):
        """As `start_job`, but returns the finished allocation."""
        return self.allocation(self.start_job(driver, script, **options), "complete", "failed")

    def allocation(self, name, *statuses):
        """The job's only allocation, once it has one of these statuses."""

        def reached():
            (allocation,) = self._api(f"job/{name}/allocations") or [None]
            assert allocation, "the job is not placed; is its task driver healthy?"
            assert allocation["ClientStatus"] in statuses, allocation["TaskStates"]
            return self._api(f"allocation/{allocation['ID']}")

        return self.until(reached, f"the job to be {' or '.join(statuses)}")

    def output(self, allocation):
        assert allocation["ClientStatus"] == "complete", allocation["TaskStates"]
        log = f"client/fs/cat/{allocation['ID']}?path=alloc/logs/main.stdout.0"
        return self.until(lambda: self._request(log), "the job's output")

    def live_allocations(self):
        allocations = self._api(f"node/{self._id}/allocations")
        return [entry for entry in allocations if entry["ClientStatus"] in ("pending", "running")]

    def clean_up(self):
        for name in self._jobs:
            self._request(f"job/{name}?purge=true", "DELETE")

    @cached_property
    def _id(self):
        return self._api("agent/self")["stats"]["client"]["node_id"]

    def _request(self, path, method="GET", body=None):
        data = [] if body is None else ["--data", json.dumps(body)]
        command = f"{_CURL}{quote(path)} {join(['-X', method, *data])}"
        if not self.options.api_socket:
            return self.host.check_output(command)
        # This machine's own NOMAD_* and proxy variables are not meant for that node.
        command += f" --unix-socket {quote(str(self.options.api_socket))}"
        local = testinfra.get_host("local://")
        return local.check_output('env -i PATH="$PATH" sh -c %s', command)

    def _api(self, path):
        return json.loads(self._request(path))

    def _processes(self, wanted):
        lines = self.host.check_output("ps -eww -o pid=,ppid=,args=").splitlines()
        rows = (line.split(maxsplit=2) for line in lines)
        return {pid: parent for pid, parent, command in rows if wanted(command)}
