"""`nomad-gpu run` behaves like its command, under raw_exec on a node whose disk is nearly full."""

import hashlib
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import termios
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import pytest

from nomad_gpu.api.runs import RunClient
from nomad_gpu.cluster.run import job_file
from nomad_gpu.cluster.run.logs import LogReader
from nomad_gpu.cluster.run.request import Choices, Request
from nomad_gpu.sim import library, nomad_binary, profile
from nomad_gpu.sim.agent import Agent
from nomad_gpu.sim.machine import Machine
from nomad_gpu.sim.sandbox import Sandbox
from tests.cluster.run.rig import NEARLY_FULL_DISK, Client, Terminal, run, until_file
from tests.support import jobs
from tests.support.prerequisites import need_root, obtain
from tests.support.processes import kill_all_in
from tests.support.waiting import until

extended = pytest.mark.extended
HARD_TEXTS = [
    *("", " ", "a b", "--", "-x", "'\"\\", "\\n\n\r\t\x1b\x7f", "é😀\u2028", "*", "~", "`id`"),
    *("${x}", "${NOMAD_ALLOC_ID}", "${attr.kernel.name}", "%{http_code}", "%{ if x }", "${~x~}"),
    *("".join(chars) for size in range(1, 5) for chars in itertools.product("$%{}", repeat=size)),
]


@pytest.fixture(
    scope="module",
    params=["1.11.3", *(pytest.param(version, marks=extended) for version in ("1.7.7", "1.9.7"))],
)
def agent(request):
    need_root()
    obtain(library.find_or_build)
    binary = obtain(nomad_binary.obtain, request.param)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ng-")))
        directory.chmod(0o755)
        machine = Machine.create(directory / "machine", profile.load("nvlink-pairs-4"))
        sandbox = stack.enter_context(Sandbox(machine, network=True, cgroups=True))
        stack.callback(kill_all_in, sandbox)
        agent = stack.enter_context(Agent(binary, directory, sandbox, dev=False))
        agent.add_plugin({"placement": "scheduler"})
        (agent.config_dir / "disk.hcl").write_text(NEARLY_FULL_DISK)
        agent.start()
        agent.wait_for(agent.device_groups, "GPUs")
        yield agent


def test_both_streams_the_exit_status_and_the_gpus(agent, new_directory):
    directory, data = new_directory(), random.Random(1).randbytes(2**20)
    (directory / "data").write_bytes(data)
    (directory / "job").write_text("#!/bin/sh\ncat data; printf $NOMAD_GPU_UUIDS >&2; exit 3")
    (directory / "job").chmod(0o755)
    status, stdout, stderr = run(agent, "--gpus", 2, "--", "./job", cwd=directory)
    assert (status, stdout == data) == (3, True)
    assert len(set(stderr.split(",")) & set(agent.sandbox.machine.uuids)) == 2


def test_arguments_and_variables_arrive_unchanged(agent):
    script = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
    variables = {f"V{number}": text for number, text in enumerate(HARD_TEXTS)}
    options = [f"--env={name}={text}" for name, text in variables.items()]
    # Only the caller's PATH leads to this Python.
    env = {"PATH": str(Path(sys.executable).parent), "MINE": "1", "SECRET": "2"}
    status, stdout, stderr = run(
        agent, *options, "--env=MINE", "--", "python", "-c", script, *HARD_TEXTS, env=env
    )
    assert (status, stderr) == (0, "")
    arguments, environment = json.loads(stdout)
    assert arguments == HARD_TEXTS
    assert {name: environment[name] for name in variables} == variables
    assert (environment["MINE"], "SECRET" in environment) == ("1", False)


def test_ctrl_c_reaches_the_commands_child_once(agent):
    script = """
import signal, sys, time
signal.signal(signal.SIGINT, lambda *_: (print("saving"), time.sleep(0.5), sys.exit(3)))
print("ready")
time.sleep(600)
"""
    shell = ("sh", "-c", 'trap : INT; "$0" -c "$1"; exit $(($? + 1))', sys.executable, script)
    with Client(agent, "--", *shell) as client:
        client.wait_for("ready")
        os.killpg(client.process.pid, signal.SIGINT)
        status = client.wait()
        assert client.stdout == b"ready\nsaving\n"
        if status == -signal.SIGINT and "Nomad has no exit status" in str(client.stderr):
            pytest.xfail("raw_exec ended its executor before that had reported the status")
        assert status == 4


@extended
def test_a_command_that_dies_of_ctrl_c_takes_the_client_with_it(agent):
    """Only then does a shell end the loop that it is in."""
    with Client(agent, "--", "sh", "-c", "echo ready; sleep 600") as client:
        client.wait_for("ready")
        client.process.send_signal(signal.SIGINT)
        assert client.wait() == -signal.SIGINT
        client.wait_until_released()


def test_a_killed_client_leaves_no_gpu_held(agent):
    with Client(agent, "--", "sh", "-c", "echo ready; sleep 600") as client:
        client.wait_for("ready")
        os.killpg(client.process.pid, signal.SIGKILL)
        client.wait_until_released()
    (allocation,) = client.allocations()
    assert "Signaling" in [e["Type"] for e in allocation["TaskStates"]["keep-logs"]["Events"]]


def test_the_time_limit(agent):
    status, stdout, stderr = run(agent, "--time", "1s", "--", "sh", "-c", "echo begun; sleep 600")
    assert (status, stdout) == (124, b"begun\n")
    assert stderr == "nomad-gpu: the time limit of 1s was reached\n"


def test_a_terminal(agent):
    with Terminal(agent, "--", "sh") as client:
        termios.tcsetwinsize(client.master, (31, 101))
        before = termios.tcgetattr(client.slave)
        client.wait_for("# ")
        client.send_keys("echo $(stty size) $PWD ${NOMAD_GPU_UUIDS%%-*}; sleep 600\r")
        client.wait_for(f"31 101 {agent.folder} GPU\r\n")
        termios.tcsetwinsize(client.master, (40, 90))
        until(lambda: client.send_keys("\x03") or client.stdout.count(b"# ") > 1)
        until(lambda: client.send_keys("stty size\r") or b"40 90" in client.stdout)
        client.send_keys("exit 5\r")
        assert client.wait() == 5
        assert termios.tcgetattr(client.slave) == before
        client.wait_until_released()


@pytest.mark.parametrize("end", ["exit", pytest.param("kill", marks=extended)])
def test_no_process_of_a_terminal_outlives_its_job(agent, end):
    script = "trap '' HUP; setsid sleep 600 & echo $! is behind; read _; exit 5"
    with Terminal(agent, "--", "sh", "-c", script) as client:
        client.wait_for("is behind")
        command_line = Path(f"/proc/{int(client.stdout.split()[0])}/cmdline")
        if end == "exit":
            client.send_keys("\r")
            assert client.wait() == 5
        else:
            client.process.kill()
        client.wait_until_released()
    with suppress(FileNotFoundError):
        assert command_line.read_bytes() == b""  # a zombie


@extended
def test_piped_input_reaches_its_end_on_a_terminal(agent):
    with Client(agent, "--pty", "--", "wc", "-c", stdin=subprocess.PIPE) as client:
        client.process.communicate(b"no newline", timeout=60)
        assert (client.wait(), client.stdout) == (0, b"no newline10\r\n")


def test_what_can_never_fit_is_not_submitted(agent):
    with Client(agent, "--gpus", 5, "--", "true") as client:
        assert (client.wait(), client.jobs()) == (125, [])
        assert "none that suits it has more than 4" in client.stderr


@extended
def test_a_terminal_at_the_time_limit(agent):
    with Terminal(agent, "--time", "2s", "--", "sh") as client:
        assert client.wait() == 124, client.stderr


@extended
def test_a_command_that_ends_before_its_limit(agent):
    assert run(agent, "--time", "1h", "--", "false") == (1, b"", "")


@extended
def test_short_commands_lose_no_output(agent):
    for number in range(12):
        assert run(agent, "echo", number) == (0, b"%d\n" % number, "")


@extended
def test_much_output_and_a_reader_that_comes_after_the_node_has_deleted_it(agent, new_directory):
    (file := new_directory() / "data").write_bytes(random.Random(2).randbytes(110 * 2**20))
    with Client(agent, "--", "cat", file, stdout=subprocess.PIPE) as client:
        (allocation,) = agent.wait_for(client.allocations, "its placement")
        client.wait_until_released()
        until(lambda: not (agent.folder / "data/alloc" / allocation["ID"]).exists())
        digest = hashlib.file_digest(client.process.stdout, "sha256").digest()
        assert (client.wait(), digest) == (0, hashlib.sha256(file.read_bytes()).digest())
        assert "lost" not in client.stderr


@extended
def test_output_that_the_node_deleted_is_said_to_be_lost(agent, new_directory):
    go = new_directory() / "go"
    with Client(agent, "--", "sh", "-c", f"echo ready; {until_file(go)}; echo end") as client:
        client.wait_for("ready")
        (allocation,) = client.allocations()
        client.process.send_signal(signal.SIGSTOP)
        go.touch()
        until(lambda: not (agent.folder / "data/alloc" / allocation["ID"]).exists())
        client.process.send_signal(signal.SIGCONT)
        assert (client.wait(), client.stdout) == (0, b"ready\n")
        assert "the end of stdout may be lost: the node no longer has it" in client.stderr


@extended
def test_rotation_loses_nothing_that_is_read_in_time_and_never_loses_in_silence(agent):
    """Nomad keeps ten files of 1 MiB here. Each step writes some MiB, and is then read."""
    data, steps = random.Random(3).randbytes(40 * 2**20), (5, 7, 7, 21)
    (folder := agent.folder / "steps").mkdir()
    (folder / "data").write_bytes(data)
    script = "; ".join(
        f"dd bs=1M count={mib} <&3; {until_file(number)}" for number, mib in enumerate(steps)
    )
    command = ("sh", "-c", f"exec 3<data; {script}")
    request = Request(job_id="rotating", command=command, directory=str(folder), detach=True)
    choices = Choices(
        driver="raw_exec", ram_mib=256, mhz=1, disk_mib=11, has_disconnect_block=False
    )
    allocation = jobs.start(agent, job_file.render(request, choices))
    logs, parts = agent.folder / "data/alloc" / allocation["ID"] / "alloc/logs", []
    nomad = RunClient({"NOMAD_ADDR": agent.address}, "default")
    frames_from = partial(nomad.log, allocation["ID"], "main", "stdout")
    reader = LogReader(frames_from, parts.append, partial(parts.append, b"<gap>"))

    def has_settled_at(end):
        files = sorted(logs.glob("main.stdout.*"), key=lambda file: int(file.suffix[1:]))
        return len(files) <= 10 and files[-1].read_bytes().endswith(data[end - 8 : end])

    for number, mib in enumerate(itertools.accumulate(steps)):
        until(partial(has_settled_at, mib * 2**20))
        agent.sandbox.run(reader.read)
        (folder / str(number)).touch()
    before, after = b"".join(parts).split(b"<gap>")
    assert (before == data[: 19 * 2**20], data.endswith(after)) == (True, True)
    assert 8 < len(after) / 2**20 <= 10


@extended
def test_a_closed_pipe_ends_the_job(agent):
    script = "while sleep 0.1; do echo more; done"
    with Client(agent, "--", "sh", "-c", script, stdout=subprocess.PIPE) as client:
        client.process.stdout.readline()
        client.process.stdout.close()
        assert client.wait() == 141
        client.wait_until_released()


@extended
def test_a_second_ctrl_c_leaves_at_once(agent, new_directory):
    go = new_directory() / "go"
    with Client(agent, "--", "sh", "-c", f"trap '' INT; echo ready; {until_file(go)}") as client:
        client.wait_for("ready")
        client.process.send_signal(signal.SIGINT)
        client.wait_for("Ctrl-C again")
        client.process.send_signal(signal.SIGINT)
        assert client.wait() == -signal.SIGINT
        assert client.allocations()[0]["ClientStatus"] == "running"
        go.touch()
        client.wait_until_released()


@extended
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--", "nonesuch"], "nonesuch: no such command on the node"),
        (["--", "./nonesuch"], "./nonesuch: no such command on the node"),
        (["--chdir", "/nonesuch", "--", "true"], "cannot enter /nonesuch on the node"),
        (["--user", "nonesuch", "--", "true"], "the node needs the user nonesuch"),
        (["--model", "h100", "--", "true"], "no node can ever run this"),
        (["--ram", "900TiB", "--", "true"], "the most that a node has for tasks"),
        (["--gpu-memory", "1GiB", "--", "true"], "memory_on_demand"),
        (["--image", "any", "--", "true"], "has the driver docker or podman"),
        (["--node-pool", "other", "--", "true"], "is in node pool default; give --node-pool"),
        (["--namespace", "other", "--", "true"], "nonexistent namespace"),
    ],
)
def test_a_command_that_never_ran(agent, arguments, words):
    status, stdout, stderr = run(agent, *arguments)
    assert (status, stdout) == (125, b"")
    assert words in stderr


@extended
def test_another_user_a_model_and_cores(agent):
    model = agent.device_groups()[0]["Name"][3:].swapcase()
    script = "id -un; echo $HOME; nproc; pwd"
    options = ("--user", "daemon", "--model", model, "--cpus", 1, "--chdir", "config")
    expected = f"daemon\n/usr/sbin\n1\n{agent.config_dir}\n"
    assert run(agent, *options, "--", "sh", "-c", script) == (0, expected.encode(), "")


@extended
def test_too_little_ram_is_named(agent):
    script = "data = b'x' * 2**29"
    status, _, stderr = run(agent, "--ram", "64MiB", "--", sys.executable, "-c", script)
    assert (status, "its 64 MiB of RAM; raise --ram" in stderr) == (137, True)


@extended
def test_it_says_why_it_waits_and_ctrl_c_ends_the_wait(agent, new_directory):
    go = new_directory() / "go"
    with Client(agent, "--gpus", 4, "--", "sh", "-c", f"echo ready; {until_file(go)}") as holder:
        holder.wait_for("ready")
        with Client(agent, "true") as patient, Client(agent, "true") as impatient:
            for client in (patient, impatient):
                client.wait_for(f"is free; in use by default/{holder.name}")
                assert " has waited " in client.stderr
            impatient.process.send_signal(signal.SIGINT)
            assert (impatient.wait(), impatient.allocations()) == (125, [])
            go.touch()
            assert (holder.wait(), patient.wait()) == (0, 0)
            assert "nomad-gpu: started on " in patient.stderr


@extended
@pytest.mark.parametrize("action", ["allocation/{}/stop", "client/allocation/{}/restart"])
def test_a_task_that_nomad_moves_or_restarts_does_not_run_twice(agent, new_directory, action):
    runs = new_directory() / "runs"
    with Client(agent, "--", "sh", "-c", f"echo once | tee -a {runs}; sleep 600") as client:
        client.wait_for("once")
        agent.api(action.format(client.allocations()[0]["ID"]), "POST", {})
        assert client.wait() == 125
        assert ("Nomad stopped" if "stop" in action else "Nomad restarted") in client.stderr
        client.wait_until_released()
    assert runs.read_text() == "once\n"


@extended
def test_a_dry_run_is_a_job_file(agent, new_directory):
    directory = new_directory()
    command = ("sh", "-c", 'printf %s "$0" > out', "${x} %{y}")
    with Client(agent, "--dry-run", "--time", "1h", "--", *command, cwd=directory) as client:
        assert (client.wait(), client.jobs(), client.stderr) == (0, [], "")
        (directory / "job.hcl").write_bytes(client.stdout)
    agent.cli("job", "run", "-detach", str(directory / "job.hcl"))
    until(lambda: (directory / "out").exists() and (directory / "out").read_text() == "${x} %{y}")
