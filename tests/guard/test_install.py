"""`install` on a live host: real Nomad, Docker and Podman, at the real paths.

Nomad's Podman driver is in no package. In its place a raw_exec task asks Podman's service for a
container, with the mounts and the variables that the driver passes.
"""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from nomad_gpu.agent import podman, sockets
from nomad_gpu.executables import PLUGIN
from nomad_gpu.install import launchers
from nomad_gpu.isolation.guard import config
from tests.doctor.conftest import new_rig  # noqa: F401
from tests.doctor.rig import DoctorReport
from tests.guard import engines
from tests.guard.cluster import EVERY_GPU, Cluster
from tests.guard.engines import CUDA_IMAGE, IMAGE
from tests.guard.host import TIMEOUT, Host
from tests.support import jobs
from tests.support.prerequisites import need_command
from tests.support.waiting import until

pytestmark = pytest.mark.timeout(900)  # with the wait for another test's Docker daemon

PODMAN_SOCKET = "unix:///run/podman/podman.sock"
PODMAN_DRIVER = 'plugin "nomad-driver-podman" { config { volumes { enabled = false } } }'
LIMITS = "--ulimit=nofile=1024:1024 --ulimit=nproc=1024:1024"


class LiveHost:
    """With NVIDIA's toolkit and no guard. Docker runs runc, and Podman crun."""

    def __init__(self, rig, directory, cleanup):
        self.rig, self.sandbox, self.directory, self.cleanup = rig, rig.sandbox, directory, cleanup
        self.host = Host(self.sandbox, directory, rig.agent.state_dir)
        cleanup.callback(self.host.close)
        self.sandbox.run(Path(config.DEFAULT_FILE).unlink)
        self.sandbox.unmount(Path("/sys/fs/cgroup/unified"))  # crun refuses v1 and v2 together
        self.nvidia = directory / "nvidia-container-runtime"
        self.nvidia.symlink_to(self.host.toolkit)
        self.daemon_json = rig.directory / "daemon.json"  # which --config-file names
        script = Path(__file__).with_name("systemctl_stand_in.py")
        (systemctl := directory / "systemctl").write_text(
            f'#!/bin/sh\nexec {shlex.join([sys.executable, "-IS", str(script)])} {directory} "$@"\n'
        )
        systemctl.chmod(0o755)
        rig.environment["PATH"] = f"{directory}:{os.environ['PATH']}"

    def start_docker(self):
        need_command("dockerd")
        settings = {"runtimes": {"nvidia": {"args": [], "path": str(self.nvidia)}}}
        docker = engines.Docker(self.sandbox, self.rig.directory, settings)
        self.docker = self.cleanup.enter_context(docker)

    def start_podman(self, settings=""):
        need_command("podman")
        need_command("crun")
        policy = {"default": [{"type": "insecureAcceptAnything"}]}
        self.sandbox.run(Path("/etc/containers/policy.json").write_text, json.dumps(policy))
        self.sandbox.run(podman.SYSTEM_FILE.write_text, settings)
        self.sandbox.run(Path("/run/podman").mkdir, exist_ok=True)
        (self.rig.agent.config_dir / "podman.hcl").write_text(PODMAN_DRIVER)
        self.podman = engines.Podman(self.sandbox, self.directory, None)
        command = [*self.podman.command, "system", "service", "--time=0", PODMAN_SOCKET]
        (self.directory / "command.json").write_text(json.dumps([command, self.podman.environment]))
        self.rig.shell("systemctl restart podman.service")
        self.wait_for_podman()

    def wait_for_podman(self):
        until(lambda: self.sandbox.run(sockets.listener, PODMAN_SOCKET), TIMEOUT)

    def remote(self, arguments):
        """The output of a Podman command that goes through the service."""
        return self.rig.shell(f"podman --url {PODMAN_SOCKET} {arguments}").strip()

    def in_podman(self, arguments):
        return self.remote(f"run --pull=never --network=none {LIMITS} {arguments}")

    def in_docker(self, runtime=""):
        """The ID of a container from outside Nomad, which goes on running."""
        options = {"NetworkMode": "none", "Runtime": runtime}
        request = {"Image": IMAGE, "Cmd": ["sleep", "600"], "HostConfig": options}
        created = self.docker.api("POST", "containers/create", json.dumps(request).encode())
        container = json.loads(created)["Id"]
        self.docker.api("POST", f"containers/{container}/start")
        self.cleanup.callback(self.docker.api, "DELETE", f"containers/{container}?force=1")
        return container

    def docker_pids(self):
        listed = json.loads(self.docker.api("GET", "containers/json"))
        details = (self.docker.api("GET", f"containers/{each['Id']}/json") for each in listed)
        return {json.loads(each)["State"]["Pid"] for each in details}

    def dockers_default(self):
        return json.loads(self.docker.api("GET", "info"))["DefaultRuntime"]

    def submit_to_podman(self, gpus, *, image=IMAGE, task="", stay=False):
        script = self.directory / f"{image.replace('/', '-')}.sh"
        text = f"""
            podman --url {PODMAN_SOCKET} run --rm --pull=never --network=none {LIMITS} \\
              --cap-add=mknod --env 'PROBE={self.host.probe}' --env 'NOMAD_*' --env 'NVIDIA_*' \\
              -v "$NOMAD_ALLOC_DIR:/alloc" -v "$NOMAD_TASK_DIR:/local" {image} sh /probe.sh \\
              >local/new && mv local/new local/report && exec sleep "$1"
        """
        if not script.exists():  # an earlier task may be reading it
            script.write_text(text)
        command = f"exec sh {script} {600 if stay else 0}"
        return self.rig.agent.submit(jobs.shell_job(command, jobs.ONE_GPU * gpus, task=task))

    def failures(self, *checks):
        report = self.rig.doctor()
        findings = (finding for check in checks for finding in report.all_of(check))
        return [finding["code"] for finding in findings if finding["level"] == "fail"]


@pytest.fixture
def new_host(new_rig, new_directory, cleanup):  # noqa: F811
    def make(machine="rtx2080", **options):
        return LiveHost(new_rig(machine, cgroups=True, **options), new_directory(), cleanup)

    return make


def readme_commands(repository):
    """The lines of the README's install, after the one that makes the virtual environment."""
    blocks = re.findall(r"```sh\n(.*?)```", (repository / "README.md").read_text(), re.DOTALL)
    (block,) = (block for block in blocks if "nomad-gpu install" in block)
    making, *commands = block.splitlines()
    assert "pip install" in making
    return commands


def test_after_the_readmes_install_a_task_opens_only_what_it_reserved(
    new_host, cleanup, installed, repository
):
    live = new_host("dual-socket-8", dev=False)
    rig, agent, host = live.rig, live.rig.agent, live.host
    live.sandbox.run(Path("/opt/nomad-gpu").symlink_to, installed)
    live.start_docker()
    live.start_podman()
    cleanup.push(agent)  # its tasks must stop while the engines are still there
    cluster = Cluster(agent, host, live.docker)

    # The agent runs with a plugin that issues no grants and has no slots, as HashiCorp's does.
    agent.add_plugin({"access": "toolkit", "placement": "scheduler"})
    cluster.start_agent()
    agent.add_plugin()
    agent.wait_for(lambda: agent.node()["Drivers"]["docker"]["Healthy"], "Docker", TIMEOUT)
    old = {"docker": cluster.submit(1, stay=True), "podman": live.submit_to_podman(1, stay=True)}
    thief = cluster.submit(image=CUDA_IMAGE, config='runtime = "nvidia"', stay=True)
    evader = cluster.submit(config='runtime = "runc"', stay=True)
    assert cluster.report(thief).opens >= host.gpus
    for job in (*old.values(), evader):
        cluster.report(job)
        cluster.wait_until_running(job)

    rig.shell(f"touch {config.DEFAULT_BINDINGS_DIR}/in-force")  # as an earlier install left it
    install, doctor = readme_commands(repository)
    said = " ".join(rig.shell(install).split())
    assert re.search(f"{thief}, [^.]* has NVIDIA devices that it has not reserved", said)
    assert re.search(f'{evader}, [^.]* names the runtime "runc"', said)
    assert not any(job in said for job in old.values())
    assert (live.dockers_default(), rig.plugin.readlink().name) == ("runc", PLUGIN)
    for job in (thief, evader):
        agent.api(f"job/{job}", "DELETE")
    for job in (thief, evader):
        agent.wait_for(lambda job=job: jobs.in_state(agent, job, "complete"), "its end", TIMEOUT)

    live.in_docker()
    outside = live.in_podman(f"--detach {IMAGE} sleep 600")
    cleanup.callback(live.podman.call, "rm", "--force", "--time=0", outside)
    pids = live.docker_pids()
    assert "was not set up" not in rig.shell(install)
    assert (live.dockers_default(), live.docker_pids()) == ("nomad-gpu", pids)
    live.remote(f"exec {outside} true")
    # Until the agent has restarted, the guard passes its tasks on.
    cluster.restart(old["docker"])
    assert cluster.report(old["docker"]).opens == host.nodes_for(*cluster.reserved(old["docker"]))
    cluster.wait_until_running(old["docker"])

    assert (live.directory / "calls").read_text().endswith("restart nomad\n")
    agent.stop()
    cluster.start_agent()
    agent.wait_for(lambda: agent.node()["Drivers"]["docker"]["Healthy"], "Docker", TIMEOUT)
    for job in old.values():
        cluster.restart(job)
    own, none = "its own", "none"
    table = {
        ("docker", "reserved", own): cluster.submit(1),
        ("docker", "reserved, and asks for all", own): cluster.submit(1, image=CUDA_IMAGE),
        ("docker", "reserved before the guard", own): old["docker"],
        ("docker", "not reserved", none): cluster.submit(),
        ("docker", "not reserved, and asks for all", none): cluster.submit(
            config='runtime = "nvidia"', task=EVERY_GPU
        ),
        ("podman", "reserved", own): live.submit_to_podman(1),
        ("podman", "reserved, and asks for all", own): live.submit_to_podman(1, image=CUDA_IMAGE),
        ("podman", "reserved before the guard", own): old["podman"],
        ("podman", "not reserved", none): live.submit_to_podman(0),
        ("podman", "not reserved, and asks for all", none): live.submit_to_podman(
            0, task=EVERY_GPU
        ),
    }
    for row, job in table.items():
        expected = host.nodes_for(*cluster.reserved(job)) if row[2] == own else set()
        assert cluster.report(job).opens == expected, row
    assert "is not allowed" in cluster.refusal(cluster.submit(config='runtime = "runc"'))

    command = f"{doctor.partition('#')[0]} --json --timeout={TIMEOUT}"
    options = {"shell": True, "env": rig.environment, "capture_output": True, "text": True}
    report = DoctorReport(live.sandbox.run(subprocess.run, command, **options))
    assert report.failures == [], report.text
    assert {report.check(name)["level"] for name in ("docker", "podman", "isolation")} == {"pass"}


def test_docker_and_its_containers_outlive_whatever_happens_to_the_guard(new_host):
    live = new_host()
    rig, file = live.rig, live.daemon_json
    rig.agent.add_plugin()
    live.start_docker()
    live.in_docker("nvidia")
    assert live.failures("docker", "isolation") == ["no-isolation"]

    # An earlier edit, which was never loaded, makes Docker refuse the reload.
    good = file.read_text()
    file.write_text(bad := good.replace("{", '{"no-such-key": 1, ', 1))
    refused = rig.run("install", "--guard", "--apply")
    assert (refused.returncode, file.read_text(), live.dockers_default()) == (1, bad, "runc")
    assert f"nothing was changed: Docker did not take the new {file}" in refused.stderr
    assert not live.sandbox.run(launchers.for_docker().exists)
    file.write_text(good)

    assert f"reload dockerd (process {live.docker.process.pid})" in rig.install()
    (broken := live.directory / "guard").write_text("#!/usr/bin/python-that-is-gone\n")
    broken.chmod(0o755)
    rig.shell(f"sed -i 's|^guard=.*|guard={broken}|' {launchers.DIRECTORY}/*")
    made_under_guard = [live.in_docker(), live.in_docker("nvidia")]
    assert live.failures("docker") == ["guard-missing"]

    pids = live.docker_pids()
    rig.install("--uninstall")
    live.docker.process.send_signal(signal.SIGHUP)
    assert (live.dockers_default(), live.docker_pids()) == ("runc", pids)
    for container in made_under_guard:
        live.docker.api("POST", f"containers/{container}/restart?t=0")
    assert len(live.docker_pids() - pids) == 2


def test_a_flag_of_the_running_docker_is_refused(new_host):
    need_command("dockerd")
    live = new_host()
    live.rig.agent.add_plugin()
    with engines.Docker(live.sandbox, live.rig.directory, {}, "--default-runtime=runc") as docker:
        refused = live.rig.run("install", "--guard", "--apply")
    assert (refused.returncode, live.daemon_json.read_text()) == (1, "{}")
    assert f"(process {docker.process.pid}) has the flag --default-runtime" in refused.stderr


@pytest.mark.extended
def test_podman_and_its_containers_outlive_whatever_happens_to_the_guard(new_host):
    live = new_host()
    rig = live.rig
    rig.agent.add_plugin()
    rig.change_base(lambda base: base["client"]["options"].update({"driver.denylist": "docker"}))
    live.start_podman('[containers]\ncgroups = "disabled"\n')  # which only crun supports
    assert live.failures("podman", "isolation") == ["podman-no-gpu", "no-isolation"]

    pid_file = live.directory / "pid"
    service = pid_file.read_text()
    pid_file.write_text("0")  # as if it had been started by hand
    refused = rig.run("install", "--guard", "--apply")
    assert f"Podman's service (process {service}) must be restarted" in refused.stderr
    pid_file.write_text(service)

    # A service that reads other files does not take the change, which is then undone.
    usual = (file := live.directory / "command.json").read_text()
    file.write_text(
        usual.replace('{"PATH"', f'{{"CONTAINERS_CONF": "{podman.SYSTEM_FILE}", "PATH"')
    )
    refused = rig.run("install", "--guard", "--apply")
    assert "nothing was changed: after a restart, Podman's service still runs" in refused.stderr
    assert not live.sandbox.run(launchers.for_podman().exists)
    file.write_text(usual)
    live.wait_for_podman()

    # The files alone do not reach a service that runs, and doctor asks the service.
    rig.shell("mv /run/podman /run/elsewhere")
    assert "restart podman" not in rig.install()
    rig.shell("mv /run/elsewhere /run/podman")
    assert live.failures("podman") == ["guard-not-default"]
    assert "restart podman.service" in rig.install()
    assert live.failures("podman") == []

    container = live.in_podman(f"--detach {IMAGE} sleep 600")
    rig.install("--uninstall")
    assert live.podman.call("stop", "--time=0", container).returncode == 0
    live.remote(f"start {container}")
    live.remote(f"rm --force --time=0 {container}")


def test_a_daemon_json_on_a_read_only_mount_changes_nothing(new_host):
    need_command("dockerd")
    rig = new_host().rig
    rig.agent.add_plugin()
    rig.shell("""set -e; mkdir /run/managed; mount -t tmpfs tmpfs /run/managed
        echo {} >/run/managed/daemon.json; ln -s /run/managed/daemon.json /etc/docker
        mount -o remount,ro /run/managed""")
    listing = f"find /etc/docker /etc/nomad-gpu {launchers.DIRECTORY} {rig.agent.config_dir} -ls"
    before = rig.shell(listing)
    assert "/run/managed is read-only" in rig.run("install", "--guard", "--apply").stderr
    assert rig.shell(listing) == before
