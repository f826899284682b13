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
from tests.support.prerequisites import NOMAD_VERSIONS, need, need_command, need_root, obtain
from tests.support.processes import alive, cli

HELLO = "Hello from GPU-16efc9cd-6886-5c12-52f8-2bef887747d9"
NOBODY = 65534
# Popen's own `user` forks, which is not safe beside gRPC's threads.
AS_NOBODY = ("setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups")
SYSTEM_PYTHON = "/usr/bin/python3"


def install(python, folder, what):
    subprocess.run([python, "-m", "venv", "--without-pip", folder], check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    subprocess.run([*pip, "install", "--quiet", "--no-compile", what], check=True, umask=0o022)
    return folder / "bin/nomad-gpu"


def check_demo(result):
    assert result.returncode == 0, result.stderr
    assert "The GPUs are SIMULATED" in result.stdout
    assert "Power usage         = 23 / 250 W" in result.stdout
    assert HELLO in result.stdout
    assert "= /dev/" not in result.stdout
    assert "\n  held by default/hello-gpu, allocation " in result.stdout


def test_installed_from_git(repository, new_folder, nomad):
    need_command("git")
    need((repository / ".git").exists(), "a git checkout")
    folder = new_folder()
    command = install(sys.executable, folder / "env", f"git+file://{repository}")
    result = subprocess.run(
        [command, "demo", "--profile", "rtx2080"],
        cwd=folder,
        env=os.environ | {"NOMAD_BIN": str(nomad)},
        capture_output=True,
        text=True,
        check=False,
    )
    check_demo(result)


def test_a_wheel_run_by_a_user_who_is_not_root(repository, new_folder, sandbox_for):
    folder, root = new_folder(), os.geteuid() == 0
    build = [sys.executable, "-m", "build", "--wheel", "--outdir", folder, repository]
    subprocess.run(build, check=True, capture_output=True)
    # Root's own Python may be in a home folder that others cannot read.
    probe = [SYSTEM_PYTHON, "-c", "import tomllib"]
    usable = Path(SYSTEM_PYTHON).exists() and not subprocess.run(probe, check=False).returncode
    need(usable or not root, "Python 3.11 in /usr/bin")
    command = install(
        SYSTEM_PYTHON if root else sys.executable, folder / "env", *folder.glob("*.whl")
    )
    (home := folder / "home").mkdir()
    if root:
        os.chown(home, NOBODY, NOBODY)
    for version in NOMAD_VERSIONS:
        shutil.copy(obtain(nomad_binary.obtain, version), folder / "nomad")
        result = sandbox_for(None).run(
            subprocess.run,
            [*(AS_NOBODY if root else ()), command, "demo", "--profile", "rtx2080"],
            env={"PATH": f"{folder}:{os.environ['PATH']}", "HOME": str(home), "TMPDIR": str(home)},
            cwd=home,
            capture_output=True,
            text=True,
        )
        assert f"Nomad v{version}" in result.stdout
        check_demo(result)
    assert [path.name for path in home.iterdir()] == [".cache"]


@pytest.mark.parametrize("driver", ["580.178.04", None])
def test_it_uses_the_machines_own_gpus_if_it_has_any(simulate, sandbox_for, nomad, driver):
    machine = simulate("h200")
    with machine.edit() as spec:
        spec.driver_version = driver
    environment = os.environ | machine.environment() | {"NOMAD_BIN": str(nomad)}
    result = cli("demo", sandbox=sandbox_for(machine), env=environment)
    if driver:
        assert "SIMULATED" not in result.stdout
        assert f"Hello from {machine.uuids[0]}" in result.stdout
        assert "Power usage         = 83 / 700 W" in result.stdout
        assert "held by default/hello-gpu" in result.stdout
    else:
        check_demo(result)


def test_without_nvidia_support_it_stops_at_once():
    script = "import sys; sys.modules['pynvml'] = None; from nomad_gpu.cli.main import main; "
    script += "sys.exit(main(['demo']))"
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=10, check=False
    )
    assert (done.returncode, done.stdout, "nvidiaGpuSupport" in done.stderr) == (1, "", True)


def test_keep_runs_until_interrupted_and_then_cleans_up(new_folder, nomad):
    folder = new_folder()
    command = [executables.find("nomad-gpu"), "demo", "--profile", "a100-mig", "--keep"]
    environment = os.environ | {"NOMAD_BIN": str(nomad), "TMPDIR": str(folder)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as demo:
        try:
            next(line for line in demo.stdout if "still running" in line)
            status = subprocess.check_output(next(demo.stdout), shell=True, text=True)
            assert "MIG 3g.20gb" in status
            family = psutil.Process(demo.pid).children(recursive=True)
        finally:
            demo.send_signal(signal.SIGTERM)
            demo.wait(60)
    assert not any(map(alive, family))
    assert not list(folder.iterdir())


def test_sim_shows_the_drivers_files_to_the_command_alone():
    need_root()
    before = sorted(Path("/dev").glob("nvidia*"))
    script = (
        "test -c /dev/nvidia1 && head -n 1 /proc/driver/nvidia/version && "
        "cat /sys/bus/pci/devices/0000:07:00.0/numa_node && "
        "grep gpu1/gi2/ci0 /proc/driver/nvidia-caps/mig-minors && exit 7"
    )
    result = cli("sim", "a100-mig", "--", "sh", "-c", script)
    assert result.returncode == 7
    assert "580.95.05" in result.stdout
    assert result.stdout.endswith("\n0\ngpu1/gi2/ci0/access 157\n")
    assert sorted(Path("/dev").glob("nvidia*")) == before
    assert "nomad-gpu-sim" not in Path("/proc/self/mountinfo").read_text()


def test_a_sandbox_hides_a_missing_folder_without_making_it(new_folder, sandbox_for):
    parent, sandbox = new_folder(), sandbox_for(None, files=True)
    (parent / "kept").write_text("the host's")
    sandbox.hide(parent / "missing")
    sandbox.run((parent / "missing/file").touch)
    assert sandbox.run((parent / "kept").read_text) == "the host's"
    assert [path.name for path in parent.iterdir()] == ["kept"]


def test_sim_finds_its_own_commands():
    done = cli("sim", "gb10", "--", "nomad-gpu", "topology", env={"PATH": "/usr/bin:/bin"})
    assert "GPU0" in done.stdout, done.stderr


def test_sim_explains_its_failures():
    assert "rtx2080" in cli("sim", "rtx9999", "--", "true").stderr
    assert "cannot run 'nonesuch'" in cli("sim", "gb10", "--", "nonesuch").stderr
    assert cli("sim", "gb10").returncode == 2
