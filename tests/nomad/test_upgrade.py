"""From the first release to this one, under a running task."""

import subprocess
import sys

import pytest

import nomad_gpu
from nomad_gpu import executables
from tests.support import jobs
from tests.support.prerequisites import need_command
from tests.support.processes import cli

FIRST_RELEASE = "e222208"


@pytest.fixture
def history(repository):
    found = [need_command("git"), "cat-file", "-e", FIRST_RELEASE]
    if subprocess.run(found, cwd=repository, check=False).returncode:
        pytest.skip("this copy has no history")
    return repository


def test_a_task_its_booking_and_a_fault_outlive_the_upgrade(new_agent, history):
    agent = new_agent("nvlink-pairs-4", dev=False)
    machine, old = agent.sandbox.machine, agent.folder / "plugin"
    archive = subprocess.check_output(["git", "archive", FIRST_RELEASE, "plugin"], cwd=history)
    subprocess.run(["tar", "-x"], input=archive, cwd=agent.folder, check=True)
    agent.add_plugin({"replicas": 2})
    (launcher := agent.plugin_dir / executables.PLUGIN).unlink()
    start = (
        f"import sys; sys.path.insert(0, '{old}'); from nomad_gpu.nomad.main import main; main()"
    )
    launcher.write_text(f"#!{sys.executable}\n{start}\n")
    launcher.chmod(0o755)
    agent.start()
    running = jobs.start(agent, jobs.shell_job("exec sleep 600"))
    assert jobs.plugin_status(agent).version == "0.1.0"
    (own,) = jobs.device_ids(agent, running)
    sick = next(n for n, uuid in enumerate(machine.uuids) if uuid not in own)
    machine.xid(sick, 48)
    agent.wait_for(lambda: any(jobs.health(agent).values()), "the fault")

    agent.stop()
    agent.add_plugin({"replicas": 2})
    agent.start()
    status = jobs.plugin_status(agent)
    assert status.version == nomad_gpu.__version__
    assert [device.uuid for device in status.devices if not device.healthy] == [machine.uuids[sick]]
    assert jobs.holders(agent) == {own.partition("::")[0]: [running["ID"]]}
    assert jobs.run(agent, jobs.shell_job("echo $NOMAD_GPU_UUIDS")) != machine.uuids[sick]
    task = agent.api(f"allocation/{running['ID']}")["TaskStates"]["main"]
    assert (task["State"], task["Restarts"]) == ("running", 0)
    assert cli("reset-health", "--all", "--state-dir", agent.state_dir).returncode == 0
    assert not list(agent.state_dir.glob("*.unreadable"))


def test_the_documented_command_takes_a_later_commit_of_the_same_version(history, tmp_path):
    manual = (history / "docs/install.md").read_text().partition("## Upgrade")[2]
    flags = next(line for line in manual.splitlines() if "pip install" in line).split()[2:-1]
    source, python = tmp_path / "source", tmp_path / "env/bin/python"
    subprocess.run(["git", "clone", "--quiet", history, source], check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-deps"]
    subprocess.run([*pip, f"git+file://{source}"], check=True)
    (source / "plugin/nomad_gpu/later.py").touch()
    author = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    subprocess.run(["git", "add", "."], cwd=source, check=True)
    subprocess.run(["git", *author, "commit", "--quiet", "-m", "Later"], cwd=source, check=True)
    subprocess.run([*pip, *flags, f"git+file://{source}"], check=True)
    subprocess.run([python, "-I", "-c", "import nomad_gpu.later"], check=True)
