"""The executable alone, in front of runtimes that only say how they were called."""

import json
import os
import re
import shutil
import signal
import subprocess
import uuid
from pathlib import Path

import pytest

from nomad_gpu import executables, files
from nomad_gpu.isolation import grants
from nomad_gpu.isolation.device_nodes import DeviceNumbers, GpuIdentity
from nomad_gpu.sim.spec import Gpu
from tests.guard import engines
from tests.guard.host import TIMEOUT
from tests.support.prerequisites import need_root
from tests.support.waiting import until

TOKEN = "7" * 64
GRANT = f"{grants.variable(TOKEN)}={TOKEN}"


class Guard:
    def __init__(self, sandbox, directory):
        self.sandbox, self.directory = sandbox, directory
        self.state_dir, self.bindings_dir = directory / "state", directory / "bindings"
        self.program = executables.find("nomad-gpu-runtime")
        self.spec = directory / "config.json"
        self.allocation = directory / str(uuid.uuid4())
        (self.gpu,) = sandbox.machine.uuids
        self.settings = {"state_dir": self.state_dir, "bindings_dir": self.bindings_dir}
        for name in ("runtime", "nvidia_runtime"):
            self.settings[name] = program = directory / name
            program.write_text(f'#!/bin/sh\necho {name} "$@"\ngrep SigIgn /proc/$$/status\n')
            program.chmod(0o755)
        engines.set_up(sandbox)
        self.configure()
        self.state_dir.mkdir()
        self.grant({self.gpu: DeviceNumbers(self.gpu, 0)})

    def configure(self, **changes):
        engines.configure_guard(self.sandbox, self.settings | changes)

    def grant(self, numbers, identity=None, tasks=None, sizes=None):
        """Writes grants.json as the plugin would, with `TOKEN` granting the machine's GPU."""
        identity = identity or GpuIdentity(self.gpu, self.sandbox.machine.spec.gpus[0].pci_address)
        granted = grants.Grants({grants.digest(TOKEN): [self.gpu]}, numbers, {self.gpu: identity})
        granted = granted._replace(tasks=tasks or {}, sizes=sizes or {})
        files.write_json(str(self.state_dir), grants.FILE, grants.encode(granted))

    def launch(self, *arguments, **environment):
        return self.sandbox.run(
            subprocess.Popen,
            [self.program, *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            cwd=self.directory,
            env=environment,
        )

    def call(self, *arguments, **environment):
        return self.launch(*arguments, **environment).communicate(timeout=TIMEOUT)[0]

    def write_spec(self, *env, nomad=True, more_mounts=(), **linux):
        """Writes the container's config.json. With `nomad`, it is a task of `self.allocation`."""
        mounts = [{"source": f"{self.allocation}/alloc", "destination": "/alloc"}] if nomad else []
        spec = {"process": {"env": env}, "mounts": [*mounts, *more_mounts], "linux": linux}
        self.spec.write_text(json.dumps(spec, indent=3))

    def create(self, *env, **options):
        self.write_spec(*env, **options)
        return self.call("create", "id")


@pytest.fixture
def guard(simulate, sandbox_for, new_directory):
    need_root()
    return Guard(sandbox_for(simulate("rtx2080"), files=True), new_directory())


def test_each_call_goes_to_the_right_runtime(guard):
    for command in ("create", "run", "restore"):
        guard.write_spec(GRANT)
        assert guard.call(command, "id").startswith(f"nvidia_runtime {command} id\n")
    assert guard.create("NVIDIA_VISIBLE_DEVICES=all").startswith("runtime create id\n")
    call, ignored = guard.call("--as-nvidia", "kill", "id", "9").splitlines()
    assert call == "runtime kill id 9"
    assert not int(ignored.split()[1], 16) & 1 << signal.SIGPIPE - 1


def test_a_container_whose_cgroup_is_not_known_to_be_its_own_is_created_with_no_limit(guard):
    guard.grant({guard.gpu: DeviceNumbers(guard.gpu, 0)}, sizes={guard.gpu: 2**30})
    (guard.directory / "pid").write_text(str(os.getpid()))
    for options, reason in [
        (["--pid-file", "pid"], "no cgroup of its own"),
        (["--pid-file", "gone"], "FileNotFoundError"),
        ([], "no --pid-file"),
    ]:
        guard.write_spec(GRANT)
        process = guard.launch("create", *options, "c" * 64)
        assert reason in process.communicate(timeout=TIMEOUT)[0]
        assert process.returncode == 0


def test_an_ambiguous_task_cannot_pass_its_token_on(guard):
    decoy = {"source": f"{guard.allocation}/main/local/{uuid.uuid4()}/alloc"}
    assert "runtime create" in guard.create(GRANT, more_mounts=[decoy]).splitlines()[-2]
    guard.allocation = guard.directory / str(uuid.uuid4())
    assert "nvidia_runtime" not in guard.create(GRANT)


def test_a_task_that_reserved_is_never_started_without_its_gpu(guard):
    reserved = f"NOMAD_GPU_UUIDS={guard.gpu}"
    lost = f"NOMAD_GPU_GRANT_0={'0' * 64}"
    assert guard.create(reserved, GRANT).startswith("nvidia_runtime create")
    refusals = [guard.create(reserved, lost), guard.create(reserved, GRANT, lost)]
    guard.allocation = guard.directory / str(uuid.uuid4())
    refusals.append(guard.create(reserved, GRANT))
    for refusal in refusals:
        assert "cannot have the GPUs that it reserved" in refusal
        assert "create id" not in refusal
    assert "has NOMAD_GPU_UUIDS but no grant" in guard.create(reserved)


@pytest.mark.parametrize("uuid_shown", [True, False])
def test_a_grant_follows_its_gpu_before_the_plugin_has_seen_the_new_numbers(guard, uuid_shown):
    machine = guard.sandbox.machine

    def create():
        for path in machine.folder.glob("proc/**/information") if not uuid_shown else ():
            path.write_text(re.sub(r"GPU-\S+", "GPU-????????-????", path.read_text()))
        return guard.create(GRANT)

    with machine.edit() as spec:
        spec.gpus[0].minor = 1
        spec.gpus.append(Gpu(pci_address="0000:99:00.0", minor=0))
    assert create().startswith("nvidia_runtime create")
    assert re.findall(r"/dev/nvidia\d", guard.spec.read_text()) == ["/dev/nvidia1"]
    with machine.edit() as spec:
        del spec.gpus[0]
    assert f"the driver no longer has {guard.gpu}" in create()


@pytest.mark.parametrize(
    ("path", "major", "minor", "refused"),
    [
        ("/dev/nvidia1", 195, 1, True),
        ("/dev/nvidia-uvm", 99, 0, True),
        ("/dev/nvidia-modeset", 195, 254, False),
        ("/dev/nvidia-fs0", 99, 0, False),
    ],
)
def test_what_nvidias_runtime_adds_is_checked_too(guard, path, major, minor, refused):
    node = json.dumps({"type": "c", "path": path, "major": major, "minor": minor})
    script = f"sed -i 's|}}], .resources|}}, {node}], \"resources|' config.json"
    guard.settings["nvidia_runtime"].write_text(f"#!/bin/sh\n{script}\n")
    guard.write_spec(GRANT)
    output = guard.call("--root", "/run/x", "create", "--bundle", ".", "id")
    assert node in guard.spec.read_text()
    assert ("its CDI file is out of date" in output) == refused
    assert output.startswith("runtime --root /run/x delete --force id\n") == refused


def test_a_jetsons_runtime_is_asked_by_index(guard):
    guard.grant({guard.gpu: DeviceNumbers(guard.gpu, 0)}, GpuIdentity(guard.gpu, None, "0"))
    guard.create(GRANT)
    assert '"NVIDIA_VISIBLE_DEVICES=0"' in guard.spec.read_text()


def test_a_failure_of_nvidias_runtime_is_passed_on(guard):
    guard.settings["nvidia_runtime"].write_text("#!/bin/sh\nexit 7\n")
    guard.write_spec(GRANT)
    creating = guard.launch("create", "id")
    assert (creating.communicate(timeout=TIMEOUT)[0], creating.returncode) == ("", 7)


def test_a_link_out_of_the_allocations_directory_is_refused(guard):
    (shared := guard.allocation / "alloc").mkdir(parents=True)
    (shared / "inside").symlink_to(shared)
    (shared / "outside").symlink_to(guard.state_dir)
    assert guard.create(more_mounts=[{"source": f"{shared}/inside"}]).startswith("runtime create")
    refusal = guard.create(more_mounts=[{"source": f"{shared}/outside"}])
    assert "leads out of the allocation's directory" in refusal


@pytest.mark.parametrize(
    ("options", "namespace", "refused"),
    [("rw", "pid", True), ("ro", "pid", False), ("rw", "cgroup", False), ("rw", "user", False)],
)
def test_a_task_that_could_leave_its_cgroup_is_refused(guard, options, namespace, refused):
    mount = {"type": "cgroup", "source": "cgroup", "options": [options]}
    output = guard.create(more_mounts=[mount], namespaces=[{"type": namespace}])
    assert ("could leave" in output) == refused


def test_it_passes_tasks_on_until_a_plugin_has_written_grants_and_never_again(guard):
    def is_passed_on():
        guard.create("NVIDIA_VISIBLE_DEVICES=all")
        return "NVIDIA_VISIBLE_DEVICES=all" in guard.spec.read_text()

    (guard.state_dir / grants.FILE).unlink()
    assert is_passed_on()
    guard.grant({})
    assert not is_passed_on()
    shutil.rmtree(guard.state_dir)
    assert not is_passed_on()


def test_a_grant_by_name_is_for_that_one_task(guard):
    def gets_its_gpu(*tasks, env=()):
        mounts = [{"source": f"{guard.allocation}/{task}/local"} for task in tasks]
        guard.create(*env, more_mounts=mounts)
        return "/dev/nvidia0" in guard.spec.read_text()

    numbers, owner = {guard.gpu: DeviceNumbers(guard.gpu, 0)}, guard.allocation
    guard.grant(numbers, tasks={grants.task_key(owner.name, "main"): [guard.gpu]})
    assert gets_its_gpu("main")
    assert gets_its_gpu(
        "main", env=[f"NOMAD_GPU_UUIDS={guard.gpu}", f"NOMAD_GPU_GRANT_0={'0' * 64}"]
    )
    assert gets_its_gpu("main", "sidecar", env=["NOMAD_TASK_NAME=main"])
    assert not gets_its_gpu("sidecar", env=["NOMAD_TASK_NAME=main"])
    assert not gets_its_gpu("main", "sidecar", env=["NOMAD_TASK_NAME=sidecar"])
    guard.allocation = guard.directory / "ffffffff-ffff-ffff-ffff-ffffffffffff"
    assert not gets_its_gpu("main")
    assert not gets_its_gpu("main", f"main/local/{owner.name}/main")


def test_a_gpu_whose_information_blocks_stops_no_other_task(guard):
    machine = guard.sandbox.machine
    with machine.edit() as spec:
        spec.gpus.append(Gpu(pci_address="0000:00:01.0", minor=1))
    (file,) = machine.folder.glob("proc/**/0000:00:01.0/information")
    make_a_pipe(file)  # whoever opens it waits for ever
    assert guard.create().startswith("runtime create")
    assert guard.create(GRANT).startswith("nvidia_runtime create")


def test_a_task_that_loses_the_gpus_it_asks_for_is_told_what_to_do(guard):
    guard.write_spec("NVIDIA_VISIBLE_DEVICES=all")
    assert 'add `device "nvidia/gpu" {}`' in guard.call("--as-nvidia", "create", "id")


def test_behind_the_launcher_only_a_tasks_creation_starts_python(guard):
    guard.program, environment = engines.LAUNCHER, {"PYTHONPROFILEIMPORTTIME": "1"}
    guard.write_spec(nomad=False)
    assert guard.call("create", "id", **environment).startswith("runtime create id\n")
    guard.write_spec(GRANT)
    assert guard.call("kill", "id", **environment).startswith("runtime kill id\n")
    assert guard.call("create", "id").startswith("nvidia_runtime create id\n")


def test_a_container_from_outside_nomad_is_untouched(guard):
    guard.write_spec(GRANT, "NVIDIA_VISIBLE_DEVICES=all", nomad=False)
    before = guard.spec.read_bytes()
    output = guard.call("create", "id", PYTHONPROFILEIMPORTTIME="1")
    assert "\nruntime create id\n" in output
    assert "nomad_gpu.isolation.grants" not in output  # the only code that looks at state_dir
    assert guard.call("--as-nvidia", "create", "id").startswith("nvidia_runtime create id\n")
    assert guard.spec.read_bytes() == before


def imports_of(guard, *arguments):
    lines = guard.call(*arguments, PYTHONPROFILEIMPORTTIME="1").splitlines()
    return {line.rpartition("|")[2].strip() for line in lines}


def test_it_imports_nothing_heavy(guard):
    guard.write_spec(GRANT)
    imported = imports_of(guard, "create", "id")
    assert "nomad_gpu.isolation.guard.tokens" in imported
    assert not imported & {"grpc", "pynvml", "msgspec", "asyncio", "dataclasses", "logging"}


def test_a_call_that_starts_no_container_loads_three_modules_of_the_guard(guard):
    prefix = "nomad_gpu.isolation."
    loaded = {name for name in imports_of(guard, "kill", "id") if name.startswith(prefix)}
    assert loaded == {f"{prefix}guard{name}" for name in ("", ".main", ".runc_args", ".config")}


def link_to_a_copy(file):
    file.symlink_to(file.rename(file.with_name("copy")))


def make_a_pipe(file):
    file.unlink()
    os.mkfifo(file)


@pytest.mark.parametrize(
    "spoil",
    [
        Path.unlink,
        link_to_a_copy,
        make_a_pipe,
        lambda file: os.truncate(file, 2**32),
        lambda file: file.write_text("[" * 100_000),
        lambda file: file.write_text(file.read_text().replace('"format": 1', '"format": 2')),
    ],
)
def test_unreadable_grants_stop_only_gpu_tasks(guard, spoil):
    spoil(guard.state_dir / grants.FILE)
    guard.write_spec(GRANT)
    refusal = guard.call("--log", "log.json", "create", "id")
    assert f"cannot read {guard.state_dir}/grants.json" in refusal
    logged = json.loads((guard.directory / "log.json").read_text())
    assert logged == {"level": "error", "msg": refusal.strip()}
    assert guard.create().startswith("runtime create")


@pytest.mark.parametrize(
    "spoil", [lambda path: path.chmod(0o777), lambda path: os.chown(path, 1, 1), link_to_a_copy]
)
def test_bindings_that_others_could_change_are_not_trusted(guard, spoil):
    guard.bindings_dir.mkdir()
    spoil(guard.bindings_dir)
    assert "that only root can write" in guard.create(GRANT)


def test_of_allocations_that_race_for_a_token_one_wins(guard):
    bundles = [guard.directory / str(number) for number in range(8)]
    for bundle in bundles:
        guard.allocation = guard.directory / str(uuid.uuid4())
        guard.write_spec(GRANT)
        bundle.mkdir()
        guard.spec.rename(bundle / "config.json")
    racing = [guard.launch("create", "-b", bundle, "id") for bundle in bundles]
    outputs = [process.communicate(timeout=TIMEOUT)[0] for process in racing]
    assert sum("nvidia_runtime create" in output for output in outputs) == 1
    assert sum("belongs to another allocation" in output for output in outputs) == 7


def test_after_a_reboot_a_task_waits_for_the_plugin_to_find_its_gpu(guard):
    guard.grant({})
    guard.write_spec(GRANT)
    waiting = guard.launch("create", "id")
    # It binds the token when it first reads the grants, and so has seen that they lack the GPU.
    until((guard.bindings_dir / "bindings.json").exists, TIMEOUT)
    assert waiting.poll() is None
    guard.grant({guard.gpu: DeviceNumbers(guard.gpu, 0)})
    assert waiting.communicate(timeout=TIMEOUT)[0].startswith("nvidia_runtime create")
    assert "/dev/nvidia0" in guard.spec.read_text()


def test_a_mistake_in_the_settings_stops_only_gpu_tasks(guard):
    guard.configure(statedir="/srv")
    assert 'correct /etc/nomad-gpu/runtime.json on this node: "statedir"' in guard.create(GRANT)
    assert guard.create().startswith("runtime create")
    assert guard.create(nomad=False).startswith("runtime create")
    assert guard.call("delete", "id").startswith("runtime delete")


def test_a_job_cannot_forge_a_line_in_the_log(guard):
    warning, call, _ = guard.create("NOMAD_GPU_GRANT_\n\x1b[2Jforged=x").splitlines()
    assert r"NOMAD_GPU_GRANT_\n\x1b[2Jforged is not a grant" in warning
    assert call == "runtime create id"


def test_a_spec_that_cannot_be_understood_is_refused(guard):
    for text in ("{", '{"mounts": 1}'):
        guard.spec.write_text(text)
        refused = guard.launch("create", "id")
        assert refused.communicate(timeout=TIMEOUT)[0].startswith("nomad-gpu-runtime: ")
        assert refused.returncode == 1
