"""`nomad-gpu demo` and `sim`, also as installed the ways that users install them."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from nomad_gpu import executables
from nomad_gpu.sim import nomad_binary
from tests.support import installs
from tests.support.prerequisites import NOMAD_VERSIONS, need, need_command, need_root, obtain
from tests.support.processes import alive, cli

HELLO = "Hello from GPU-16efc9cd-6886-5c12-52f8-2bef887747d9"
NOBODY = 65534
# Popen's own `user` forks, which is not safe beside gRPC's threads.
AS_NOBODY = ("setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups")


def check_demo(result):
    assert result.returncode == 0, result.stderr
    assert "The GPUs are SIMULATED" in result.stdout
    assert "Power usage         = 23 / 250 W" in result.stdout
    assert HELLO in result.stdout
    assert HELLO.replace("Hello from", "\nThis command has") in result.stdout
    assert "= /dev/" not in result.stdout
    assert "\n  held by default/hello-gpu, allocation " in result.stdout


@pytest.mark.extended
def test_installed_from_git_and_upgraded_as_documented(repository, new_directory, nomad):
    """A later commit may have the same version number, which pip takes for no change."""
    need((repository / ".git").exists(), "a git checkout")
    directory = new_directory()
    source, environment = directory / "source", installs.new_environment(directory / "env")
    subprocess.run([need_command("git"), "clone", "--quiet", repository, source], check=True)
    installs.pip_install(environment, f"git+file://{source}")
    result = subprocess.run(
        [environment / "bin/nomad-gpu", "demo", "--profile", "rtx2080"],
        cwd=directory,
        env=os.environ | {"NOMAD_BIN": str(nomad)},
        capture_output=True,
        text=True,
        check=False,
    )
    check_demo(result)

    (source / "plugin/nomad_gpu/later.py").touch()
    author = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    subprocess.run(["git", "add", "."], cwd=source, check=True)
    subprocess.run(["git", *author, "commit", "--quiet", "-m", "Later"], cwd=source, check=True)
    manual = (repository / "docs/install.md").read_text().partition("## Upgrade")[2]
    flags = next(line for line in manual.splitlines() if "pip install" in line).split()[2:-1]
    installs.pip_install(environment, "--no-deps", *flags, f"git+file://{source}")
    subprocess.run([environment / "bin/python", "-I", "-c", "import nomad_gpu.later"], check=True)


def test_a_wheel_run_by_a_user_who_is_not_root(installed, new_directory, sandbox_for):
    """On the oldest Nomad, since the other tests here run the newest."""
    directory, is_root, version = new_directory(), os.geteuid() == 0, NOMAD_VERSIONS[0]
    (home := directory / "home").mkdir()
    if is_root:
        os.chown(home, NOBODY, NOBODY)
    shutil.copy(obtain(nomad_binary.obtain, version), directory / "nomad")
    result = sandbox_for(None).run(
        subprocess.run,
        [*(AS_NOBODY if is_root else ()), installed / "bin/nomad-gpu", "demo", "--profile=rtx2080"],
        env={"PATH": f"{directory}:{os.environ['PATH']}", "HOME": str(home), "TMPDIR": str(home)},
        cwd=home,
        capture_output=True,
        text=True,
    )
    check_demo(result)
    assert f"Nomad v{version}" in result.stdout
    assert [path.name for path in home.iterdir()] == [".cache"]


@pytest.mark.parametrize("driver", ["580.178.04", None])
@pytest.mark.extended
def test_it_uses_the_machines_own_gpus_if_it_has_any(simulate, sandbox_for, nomad, driver):
    machine = simulate("h200")
    with machine.edit() as spec:
        spec.driver_version = driver
    # A proxy that does not exist, which the demo must not use for its own agent.
    variables = {"NOMAD_BIN": str(nomad), "http_proxy": "http://127.0.0.1:9", "no_proxy": ""}
    environment = os.environ | machine.environment() | variables
    result = cli("demo", sandbox=sandbox_for(machine), env=environment)
    if driver:
        assert "SIMULATED" not in result.stdout
        assert f"Hello from {machine.uuids[0]}" in result.stdout
        assert "Power usage         = 83 / 700 W" in result.stdout
        assert "held by default/hello-gpu" in result.stdout
    else:
        check_demo(result)


def test_without_nvidia_support_it_stops_before_starting_anything():
    script = "import sys; sys.modules['pynvml'] = None; from nomad_gpu.cli.main import main; "
    script += "sys.exit(main(['demo']))"
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=False
    )
    assert (done.returncode, done.stdout, "nvidiaGpuSupport" in done.stderr) == (1, "", True)


@pytest.mark.extended
def test_keep_runs_until_interrupted_and_then_cleans_up(new_directory, nomad):
    directory = new_directory()
    command = [executables.find("nomad-gpu"), "demo", "--profile", "a100-mig", "--keep"]
    environment = os.environ | {"NOMAD_BIN": str(nomad), "TMPDIR": str(directory)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as demo:
        try:
            next(line for line in demo.stdout if "still running" in line)
            status = subprocess.check_output(next(demo.stdout), shell=True, text=True)
            assert "MIG 3g.20gb" in status
            descendants = psutil.Process(demo.pid).children(recursive=True)
        finally:
            demo.send_signal(signal.SIGTERM)
            demo.wait(200)
    assert not any(map(alive, descendants))
    assert not list(directory.iterdir())


@pytest.fixture
def sim(sandbox_for):
    """Runs `nomad-gpu sim` in a sandbox, since as root it makes /var/lib/nomad-gpu to mount on."""

    def run(*arguments, cgroups=False, **options):
        return cli("sim", *arguments, sandbox=sandbox_for(None, cgroups=cgroups), **options)

    return run


def test_sim_shows_the_drivers_files_to_the_command_alone(sandbox_for):
    outside = sandbox_for(None, files=True)

    def devices_and_mounts():
        return sorted(Path("/dev").iterdir()), Path("/proc/thread-self/mountinfo").read_text()

    devices, _ = outside.run(devices_and_mounts)
    script = (
        "test -c /dev/nvidia1 && head -n 1 /proc/driver/nvidia/version && "
        "cat /sys/bus/pci/devices/0000:07:00.0/numa_node && "
        "grep gpu1/gi2/ci0 /proc/driver/nvidia-caps/mig-minors && exit 7"
    )
    result = cli("sim", "a100-mig", "--", "sh", "-c", script, sandbox=outside)
    assert result.returncode == 7
    assert "580.95.05" in result.stdout
    assert result.stdout.endswith("\n0\ngpu1/gi2/ci0/access 157\n")
    devices_after, mounts_after = outside.run(devices_and_mounts)
    assert devices_after == devices
    assert "nomad-gpu-sim" not in mounts_after


def test_sim_gives_the_command_cgroups_only_when_asked(sim):
    need_root()
    command = ("gb10", "--", "find", "/sys/fs/cgroup", "-name", "cgroup.procs")
    assert sim(*command, cgroups=True).stdout == ""
    assert "cgroup.procs" in sim("--cgroups", *command, cgroups=True).stdout


def test_sim_finds_its_own_commands(sim):
    done = sim("gb10", "--", "nomad-gpu", "topology", env={"PATH": "/usr/bin:/bin"})
    assert "GPU0" in done.stdout, done.stderr


def test_sim_explains_its_failures(sim):
    assert "rtx2080" in sim("rtx9999", "--", "true").stderr
    assert "cannot run 'nonesuch'" in sim("gb10", "--", "nonesuch").stderr
    assert sim("gb10").returncode == 2
