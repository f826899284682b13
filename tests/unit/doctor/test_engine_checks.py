"""The checks of Docker, Podman, the toolkit and the guard, on real config files.

A small server stands in for Docker. tests/doctor/test_matrix.py holds the same checks against
real containers.
"""

import json
import re
from functools import partial
from pathlib import Path

import pytest
import yaml
from msgspec.structs import replace

from nomad_gpu import settings
from nomad_gpu.agent import config, docker, drivers, hcl1, podman
from nomad_gpu.doctor import cdi_child
from nomad_gpu.doctor.checks import engines as checks
from nomad_gpu.doctor.checks import toolkit as toolkit_checks
from nomad_gpu.doctor.facts import engines, toolkit
from nomad_gpu.install import launchers
from nomad_gpu.node.cdi_report import CdiRequest, stamp
from tests.unit.doctor.records import GPU_A, GPU_B, SHORT_B, device, nvml, summary

MIG_DEVICE = "MIG-cccccccc-0000-0000-0000-000000000000"
CDI_MODE = '[nvidia-container-runtime]\nmode = "cdi"\n'
PODMAN_BLOCK = 'plugin "nomad-driver-podman" { config { volumes { enabled = false } } }'


def docker_block(*allowed):
    return f'plugin "docker" {{ config {{\nallow_runtimes = {json.dumps(allowed)}\n}} }}'


def parse(text):
    return config.from_file("agent.hcl", hcl1.parse(text))


class EngineRig:
    """A machine with two GPUs, NVIDIA's toolkit and the guard, but with no engine in use yet."""

    def __init__(self, root, serve_json, monkeypatch):
        self.root, self.serve_json, self.monkeypatch = root, serve_json, monkeypatch
        self.agent_config, self.docker_host = "", f"unix://{root}/absent.sock"
        self.devices = [device(GPU_A), device(GPU_B)]
        self.guard = self.program("venv-guard", "#!/bin/sh")
        self.launcher = self.program(launchers.GUARD, launchers.Launcher(str(self.guard)).text)
        self.nvidia, self.runc = self.program("nvidia-container-runtime"), self.program("runc")
        self.guard_file, self.toolkit_file = root / "runtime.json", root / "config.toml"
        self.configure_guard()
        (root / "in-force").touch()
        (root / "libcuda.so.1").touch()
        for name in ("etc-cdi", "run-cdi"):
            (root / name).mkdir()
        self.configure_toolkit("")
        monkeypatch.setenv("NOMAD_GPU_RUNTIME_CONFIG", str(self.guard_file))
        monkeypatch.setenv("CONTAINERS_CONF", str(root / "containers.conf"))
        monkeypatch.setattr(toolkit, "gather", partial(toolkit.gather, self.toolkit_file))
        monkeypatch.setattr(drivers, "RUN_DIRECTORY", root)
        monkeypatch.setattr(docker, "from_unit", lambda: None)
        monkeypatch.setattr(docker, "is_installed", lambda: False)
        monkeypatch.setattr(podman, "is_installed", lambda: True)

    def configure_guard(self, **more):
        paths = {"nvidia_runtime": self.nvidia, "bindings_dir": self.root, **more}
        self.guard_file.write_text(json.dumps(paths, default=str))

    def program(self, name, text=""):
        (path := self.root / name).write_text(text)
        path.chmod(0o755)
        return path

    def use_docker(self, default="runc", **runtimes):
        paths = {name: {"path": str(path)} for name, path in {"runc": "runc", **runtimes}.items()}
        self.docker_host = self.serve_json(
            {"/info": {"Runtimes": paths, "DefaultRuntime": default}}
        )

    def use_podman(self, path):
        self.agent_config = PODMAN_BLOCK
        (self.root / "containers.conf").write_text(
            f'[engine]\nhooks_dir = ["{self.root}"]\nruntime = "r"\n'
            f'[engine.runtimes]\nr = ["{self.root}/absent", "{path}"]'
        )

    def use(self, engine, runtime):
        """Sets an engine up as it comes ("stock"), with NVIDIA's runtime, or with the guard."""
        if engine == "podman":
            self.use_podman(
                {"stock": self.runc, "nvidia": self.nvidia, "guard": self.launcher}[runtime]
            )
            return
        self.agent_config = docker_block("nomad-gpu", "nvidia")
        if runtime == "guard":
            self.use_docker("nomad-gpu", **{"nomad-gpu": self.launcher, "nvidia": self.launcher})
        else:
            self.use_docker(**({"nvidia": self.nvidia} if runtime == "nvidia" else {}))

    def configure_toolkit(self, text):
        directories = json.dumps([f"{self.root}/etc-cdi", f"{self.root}/run-cdi"])
        self.toolkit_file.write_text(
            f"{text}\n[nvidia-container-runtime.modes.cdi]\nspec-dirs = {directories}"
        )

    def write_cdi(self, name, minors=None, library="libcuda.so.1", **edits):
        devices = [
            {
                "name": uuid,
                "containerEdits": {"deviceNodes": [{"path": f"/dev/nvidia{minor}", "major": 195}]},
            }
            for uuid, minor in (minors or {GPU_A: 0, GPU_B: 1}).items()
        ]
        edits["mounts"] = [{"hostPath": str(self.root / library)}]
        document = {"kind": "nvidia.com/gpu", "devices": devices, "containerEdits": edits}
        (self.root / name).write_text((yaml.safe_dump if ".yaml" in name else json.dumps)(document))

    def gather(self):
        return engines.gather(parse(self.agent_config), {"DOCKER_HOST": self.docker_host}, 60)

    def findings(self, access, facts=None):
        facts, parsed = facts or self.gather(), settings.parse({"access": access})
        return [
            *checks.docker(facts, parsed, "nomad-gpu"),
            *checks.podman(facts, parsed, "nomad-gpu"),
            *toolkit_checks.libraries(facts, parsed, nvml(*self.devices).status),
            *checks.isolation(facts, parsed, "nomad-gpu"),
        ]

    def report_to_plugin(self, access):
        self.monkeypatch.setenv("DOCKER_HOST", self.docker_host)
        request = CdiRequest(0, access, {GPU_A: (GPU_A, 0), GPU_B: (GPU_B, 1)})
        return cdi_child.report(request, parse(self.agent_config))

    def failures(self, access, facts=None):
        return [finding for finding in self.findings(access, facts) if finding.level == "fail"]

    def codes(self, access, facts=None):
        return [finding.code for finding in self.failures(access, facts)]


@pytest.fixture
def machine(tmp_path, serve_json, monkeypatch):
    return EngineRig(tmp_path, serve_json, monkeypatch)


@pytest.mark.parametrize(
    ("engine", "runtime", "with_auto", "with_toolkit", "with_guarded"),
    [
        ("docker", "stock", "runtime-missing no-isolation", "runtime-missing", "runtime-missing"),
        ("docker", "nvidia", "no-isolation", "", "runtime-missing"),
        ("docker", "guard", "", "guard-without-grants", ""),
        ("podman", "stock", "podman-no-gpu no-isolation", "podman-no-gpu", "guard-not-default"),
        ("podman", "nvidia", "no-isolation", "", "guard-not-default"),
        ("podman", "guard", "", "guard-without-grants", ""),
    ],
)
def test_which_runtime_suits_which_access(
    machine, engine, runtime, with_auto, with_toolkit, with_guarded
):
    machine.use(engine, runtime)
    codes = [" ".join(machine.codes(access)) for access in ("auto", "toolkit", "guarded")]
    assert codes == [with_auto, with_toolkit, with_guarded]


def test_a_node_with_no_engine_has_nothing_to_isolate(machine):
    assert summary(machine.findings("auto")) == ["pass ok", "pass ok"]


def test_under_auto_the_runtime_that_nomad_asks_for_must_be_the_guard_and_allowed(machine):
    machine.use("docker", "guard")
    machine.agent_config = docker_block("nomad-gpu")
    assert (machine.codes("auto"), machine.codes("guarded")) == (["runtime-not-allowed"], [])
    machine.use_docker("nomad-gpu", **{"nomad-gpu": machine.launcher, "nvidia": machine.nvidia})
    assert (machine.codes("auto"), machine.codes("guarded")) == (["runtime-missing"], [])


def test_a_guard_that_still_passes_every_task_on(machine):
    machine.use("docker", "guard")
    facts = replace(machine.gather(), guard_in_force=False)
    assert machine.codes("auto", facts) == ["guard-not-in-force"]
    machine.launcher.write_text(launchers.Launcher(guard="").text)
    assert machine.codes("auto") == ["no-isolation"]


def test_the_guard_must_look_where_the_running_plugin_has_fallen_back_to(machine):
    machine.use("docker", "guard")
    findings = checks.isolation(machine.gather(), settings.Settings(), "", Path("/home/n/state"))
    assert summary(findings) == ["fail guard-state-dir"]


def test_podmans_running_service_counts_for_more_than_its_files(machine):
    def serve(runtime):
        host = {"ociRuntime": {"name": "r", "path": str(runtime)}}
        address = machine.serve_json({"/v4.0.0/libpod/info": {"host": host}})
        machine.agent_config = podman_block(f'socket {{ socket_path = "{address}" }}')

    machine.use("podman", "guard")
    serve(machine.nvidia)
    assert machine.codes("auto") == ["guard-not-default", "no-isolation"]
    machine.use("podman", "stock")
    serve(machine.launcher)
    assert "warn guard-not-default" in summary(machine.findings("auto"))


def test_podmans_driver_without_podman_runs_no_job(machine, monkeypatch):
    machine.use("podman", "stock")
    monkeypatch.setattr(podman, "is_installed", lambda: False)
    assert machine.codes("auto") == []


def test_a_service_that_does_not_answer_is_not_said_to_run_the_guard(machine):
    machine.use("podman", "guard")
    socket = f'socket_path = "{machine.serve_json({})}"'
    machine.agent_config = podman_block(f"{socket}\nvolumes {{ enabled = false }}")
    (finding,) = checks.podman(machine.gather(), settings.parse({}), "nomad-gpu")
    assert "does not answer" in finding.message


def test_a_containers_conf_that_podman_refuses_is_named_with_its_line(machine):
    machine.use("podman", "guard")
    (file := machine.root / "containers.conf").write_text(f"{file.read_text()}\n[engine]\n")
    finding = machine.failures("auto")[0]
    assert finding.code == "podman-config"
    assert re.search(f"{file}: .*line 6", finding.message)


def test_a_docker_that_cannot_start_is_not_taken_for_one_that_is_not_in_use(machine, monkeypatch):
    (file := machine.root / "daemon.json").write_text('{"default-runtime": "nomad-gpu"}')
    unit = docker.Daemon((f"--config-file={file}", "--default-runtime", "runc"))
    monkeypatch.setattr(docker, "from_unit", lambda: unit)
    assert machine.codes("auto") == ["docker-config"]


def test_docker_is_not_in_use_if_it_has_no_socket_or_is_denied(machine):
    assert summary(machine.findings("toolkit")) == ["pass ok", "warn no-isolation"]
    assert machine.findings("toolkit")[0].message == "Docker is not in use"
    machine.use_docker()
    for option in ('"driver.denylist" = "exec, docker"', '"driver.allowlist" = "exec"'):
        machine.agent_config = f"client {{ options {{ {option} }} }}"
        assert machine.findings("toolkit")[0].message == "Docker is not in use"


@pytest.mark.parametrize("answer", [500, ["odd"]])
def test_a_docker_that_gives_no_usable_answer_is_not_checked(machine, answer):
    machine.docker_host = machine.serve_json({"/info": answer})
    assert summary(machine.findings("toolkit"))[0] == "warn not-checked"


@pytest.mark.parametrize(
    ("runtime", "access", "code"),
    [("nvidia", "toolkit", "runtime-not-allowed"), ("guard", "guarded", "guard-bypass")],
)
def test_the_printed_allow_runtimes_repairs_it(machine, runtime, access, code):
    machine.use("docker", runtime)
    machine.agent_config = docker_block("runc")
    (finding,) = machine.failures(access)
    assert (finding.code, finding.place.line) == (code, 2)
    setting = re.search("`(.+?)`", finding.fix)[1]
    machine.agent_config = f'plugin "docker" {{ config {{ {setting} }} }}'
    assert machine.codes(access) == []


def test_nomads_default_allows_runc_and_a_later_block_brings_that_back(machine):
    machine.use("docker", "guard")
    machine.agent_config += '\nplugin "docker" { config { allow_privileged = false } }'
    assert machine.codes("guarded") == ["guard-bypass"]
    machine.agent_config = ""
    assert machine.codes("guarded") == ["guard-bypass"]


def test_a_guard_that_is_gone_and_is_not_the_default(machine):
    machine.use_docker(nvidia=machine.nvidia, guard=machine.launcher)
    machine.launcher.unlink()
    assert machine.codes("guarded") == ["guard-missing", "guard-not-default", "guard-bypass"]
    assert machine.failures("guarded")[-1].message.endswith('"runc", "nvidia"')


@pytest.mark.parametrize("engine", ["docker", "podman"])
@pytest.mark.parametrize("text", [None, "#!/gone/python", "#!/bin/sh\nexit 1"])
def test_a_launcher_whose_guard_is_gone_or_does_not_start(machine, engine, text):
    machine.use(engine, "guard")
    machine.guard.write_text(text) if text else machine.guard.unlink()
    (finding,) = machine.failures("guarded")
    assert finding.code == "guard-missing"
    assert str(machine.guard) in finding.message


def test_a_runtime_of_nvidias_that_is_registered_but_gone(machine):
    machine.use("docker", "nvidia")
    machine.nvidia.unlink()
    assert machine.codes("toolkit") == ["runtime-missing"]


@pytest.mark.parametrize("engine", ["docker", "podman"])
def test_a_guard_with_no_toolkit(machine, engine):
    machine.use(engine, "guard")
    facts = replace(machine.gather(), guard_nvidia=None)
    assert machine.codes("guarded", facts) == ["toolkit-missing"]


def podman_block(settings):
    return f'plugin "nomad-driver-podman" {{ config {{ {settings} }} }}'


@pytest.mark.parametrize(
    ("text", "warned"),
    [
        (podman_block("volumes { enabled = false }"), False),
        (podman_block('volumes { enabled = false, selinuxlabel = "z" }'), False),
        (podman_block('volumes = { selinuxlabel = "z", enabled = false }'), False),
        (podman_block('volumes { enabled = "false" }'), False),
        (podman_block('gc { container = false }\nvolumes = [{ enabled = "0" }]'), False),
        ('plugin "podman" {}\n' + PODMAN_BLOCK, False),
        ('{"plugin": {"podman": {"config": [{"volumes": [{"enabled": false, "a": 1}]}]}}}', False),
        (podman_block(""), True),
        (podman_block('volumes { selinuxlabel = "z" }'), True),
        (podman_block('volumes { enabled = "true", selinuxlabel = "z" }'), True),
        (podman_block("gc { enabled = false }"), True),
    ],
)
def test_podman_jobs_that_may_mount_volumes_can_go_round_the_guard(machine, text, warned):
    machine.use("podman", "guard")
    machine.agent_config = text
    assert ("warn podman-volumes" in summary(machine.findings("guarded"))) == warned


def test_nvidias_hook_counts_only_where_it_can_work(machine):
    machine.use("podman", "stock")
    hook = machine.root / "nvidia-container-runtime-hook"
    (machine.root / "hook.json").write_text(json.dumps({"hook": {"path": str(hook)}}))
    assert machine.codes("toolkit") == ["podman-no-gpu"]
    hook.touch(0o755)
    assert machine.codes("toolkit") == []
    machine.configure_toolkit(CDI_MODE)
    assert machine.codes("toolkit") == ["podman-no-gpu"]


@pytest.mark.parametrize(
    ("text", "code", "ending"),
    [
        ('{"state_dir": "/elsewhere"}', "guard-state-dir", "where there are none"),
        ("{", "guard-config", "(char 1))"),
        ('{"nvidia_runtime": "/gone; runtime"}', "guard-config", "cannot find /gone; runtime"),
    ],
)
def test_the_guards_own_settings(machine, text, code, ending):
    machine.guard_file.write_text(text)
    (finding,) = machine.failures("guarded")
    assert finding.code == code
    assert finding.message.endswith(ending)


@pytest.mark.parametrize(
    ("config_toml", "cdi_files", "expected", "words"),
    [
        ("", [], [], ""),
        (CDI_MODE, [{}], [], ""),
        (CDI_MODE, [], ["cdi-stale"], "no CDI file names"),
        (CDI_MODE, [{"minors": {"0": 0, "1": 1}}], ["cdi-stale"], "no CDI file names"),
        (CDI_MODE, [{"minors": {GPU_A: 1, GPU_B: 0}}], ["cdi-stale"], "wrong device node"),
        (CDI_MODE, [{"library": "libcuda.so.570"}], ["cdi-stale"], "so.570, which is gone"),
        (CDI_MODE, [{"library": "runc"}], ["cdi-stale"], "has no libcuda"),
        (CDI_MODE, [{}, {}], ["cdi-stale"], "both"),
        (f"{toolkit.ACCEPTS_VARIABLE} = false", [], ["toolkit-refuses"], "NVIDIA_VISIBLE_DEVICES"),
        ("[", [], ["toolkit-config"], "cannot be read"),
    ],
    ids=[
        *("as installed", "cdi", "no file", "by index", "old minors", "old driver", "no libcuda"),
        *("two files", "no variable", "damaged"),
    ],
)
@pytest.mark.parametrize("engine", ["docker", "podman"])
@pytest.mark.parametrize(("runtime", "access"), [("nvidia", "toolkit"), ("guard", "auto")])
def test_the_toolkit(machine, engine, runtime, access, config_toml, cdi_files, expected, words):
    machine.use(engine, runtime)
    machine.configure_toolkit(config_toml)
    for number, options in enumerate(cdi_files):
        machine.write_cdi(f"etc-cdi/{number}.json", **options)
    failures = machine.failures(access)
    assert [finding.code for finding in failures] == expected
    assert all(words in finding.message for finding in failures)
    mistakes = machine.report_to_plugin(access).mistakes
    assert list(mistakes) == ([GPU_A, GPU_B] if expected == ["cdi-stale"] else [])
    assert all(words in mistake for mistake in mistakes.values())


@pytest.mark.parametrize("mode", ["legacy", "auto", "jit-cdi", "csv"])
def test_the_plugin_wants_no_cdi_file_in_the_toolkits_other_modes(machine, mode):
    machine.use("docker", "guard")
    machine.configure_toolkit(CDI_MODE.replace("cdi", mode))
    assert not machine.report_to_plugin("auto").mistakes


def test_the_plugin_wants_no_cdi_file_without_an_engine(machine):
    machine.configure_toolkit(CDI_MODE)
    assert not machine.report_to_plugin("guarded").mistakes
    machine.use("docker", "nvidia")
    assert machine.report_to_plugin("auto").mistakes
    machine.agent_config = 'client { options { "driver.denylist" = "docker" } }'
    assert not machine.report_to_plugin("auto").mistakes


def test_the_plugin_says_nothing_of_a_cdi_file_that_only_root_may_read(machine, monkeypatch):
    machine.use("docker", "nvidia")
    machine.configure_toolkit(CDI_MODE)
    machine.write_cdi("etc-cdi/nvidia.json", {"0": 0})
    assert machine.report_to_plugin("auto").mistakes
    monkeypatch.setattr("os.access", lambda path, _: not str(path).endswith("nvidia.json"))
    assert not machine.report_to_plugin("auto").mistakes


def test_the_plugin_is_told_to_watch_a_file_that_a_cdi_file_lacks(machine):
    machine.use("docker", "nvidia")
    machine.configure_toolkit(CDI_MODE)
    machine.write_cdi("etc-cdi/nvidia.json", library="libcuda.so.570")
    sources = machine.report_to_plugin("auto").sources
    (restored := machine.root / "libcuda.so.570").touch()
    assert [path for path, seen in sources.items() if stamp(path) != seen] == [str(restored)]


def test_the_plugin_is_told_to_watch_libcuda_which_a_new_driver_removes(machine):
    machine.use("docker", "nvidia")
    machine.configure_toolkit(CDI_MODE)
    machine.write_cdi("etc-cdi/nvidia.json")
    sources = machine.report_to_plugin("auto").sources
    (removed := machine.root / "libcuda.so.1").unlink()
    assert [path for path, seen in sources.items() if stamp(path) != seen] == [str(removed)]


@pytest.mark.parametrize("access", ["toolkit", "guarded"])
def test_the_cdi_runtime_needs_each_mig_device_named_in_some_directory(machine, access):
    machine.nvidia = machine.program("nvidia-container-runtime.cdi")
    machine.configure_guard()
    machine.use("docker", "guard" if access == "guarded" else "nvidia")
    machine.devices = [device(GPU_A), device(MIG_DEVICE, gpu_uuid=GPU_B)]
    machine.write_cdi("etc-cdi/nvidia.json")
    (finding,) = machine.failures(access)
    assert f"names {MIG_DEVICE[:12]}, so" in finding.message
    machine.write_cdi("run-cdi/new.yaml", {MIG_DEVICE: 1, GPU_A: 0})
    assert machine.codes(access) == []


def test_a_cdi_file_that_cannot_be_read_is_named_and_spoils_no_other(machine):
    machine.use("docker", "nvidia")
    machine.configure_toolkit(CDI_MODE)
    machine.write_cdi("etc-cdi/nvidia.yaml", {GPU_A: 0})
    (damaged := machine.root / "etc-cdi/other.yaml").write_text("{" * 1000)
    (finding,) = machine.failures("toolkit")
    assert finding.message.startswith(f"no CDI file names {SHORT_B} ({damaged} cannot be read)")


def test_a_cdi_file_needs_its_hooks_and_the_nodes_that_it_gives_no_numbers_for(machine):
    nodes = [{"path": "/dev/gone"}, {"path": "/dev/numbered", "type": "c", "major": 195}]
    machine.write_cdi("etc-cdi/a.yaml", hooks=[{"path": "/gone/hook"}], deviceNodes=nodes)
    entry = toolkit.gather().cdi_devices[GPU_A]
    assert (entry.nodes, bool(entry.libcuda)) == (("/dev/nvidia0",), True)
    assert set(entry.missing_files) == {"/gone/hook", "/dev/gone"}


@pytest.mark.parametrize(
    ("client", "uid", "expected"),
    [
        ("", 0, ["warn chroot-no-libraries"]),
        ("", 4242, []),
        ('chroot_env { "/bin" = "/bin" }', 0, ["fail chroot-no-libraries"]),
        ('chroot_env { "/srv/driver" = "/srv/driver" }', 0, []),
        ('options { "driver.denylist" = "exec" }', 0, []),
    ],
)
def test_exec_needs_the_libraries_in_its_chroot(client, uid, expected):
    libcuda = Path("/srv/driver/lib/libcuda.so.1").resolve()
    assert summary(toolkit_checks.chroot(parse(f"client {{ {client} }}"), uid, libcuda)) == expected
