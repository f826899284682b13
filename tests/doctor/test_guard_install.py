"""`install --guard --apply`, and its undoing."""

import json
from pathlib import Path

import pytest

from nomad_gpu.install.guard_plan import DAEMON_JSON, PODMAN_FILE
from tests.doctor.clinic import tree
from tests.guard import engines
from tests.support.prerequisites import need_command

FOLDERS = ("/etc/docker", "/etc/containers", "/etc/nomad-gpu")
DAEMON = '{ "debug": true,\n  "runtimes": {"nvidia": {"path": "nvidia-container-runtime"}} }'
DOCKER = '# Ours.\nplugin "docker" {\n  config {\n    allow_privileged = true # why not\n  }\n}\n'


@pytest.fixture
def node(clinic):
    need_command("dockerd")
    need_command("podman")
    for folder in (*FOLDERS, "/run", "/usr/local/libexec"):
        clinic.sandbox.hide(Path(folder))
    del clinic.environment["NOMAD_GPU_RUNTIME_CONFIG"]
    clinic.sandbox.run(DAEMON_JSON.write_text, DAEMON)
    (theirs := clinic.agent.config_dir / "docker.hcl").write_text(DOCKER)
    theirs.chmod(0o600)
    return clinic


def files(clinic):
    found = {}
    for folder in (*map(Path, FOLDERS), clinic.agent.config_dir):
        found |= clinic.sandbox.run(tree, folder)
    found.pop(Path("/etc/docker/key.json"), None)  # which dockerd itself writes
    return {path: its for path, its in found.items() if its[1] is not False}


def test_it_sets_the_guard_up_keeps_the_rest_and_is_undone(node, cleanup):
    before = files(node)
    assert str(DAEMON_JSON) in node.install("--guard", "--apply", "--dry-run")
    assert files(node) == before
    node.install("--guard", "--apply")
    after = files(node)
    assert "already" in node.install("--guard", "--apply")
    for path in (DAEMON_JSON, node.agent.config_dir / "docker.hcl"):
        assert after[Path(f"{path}.before-nomad-gpu")] == before[path]
        assert after[path][0] == before[path][0]
    assert PODMAN_FILE in after

    daemon = json.loads(after[DAEMON_JSON][1])
    assert daemon["debug"]
    cleanup.enter_context(engines.Docker(node.sandbox, node.agent.folder, daemon))
    (node.agent.config_dir / "podman.hcl").write_text('plugin "nomad-driver-podman" {}')
    node.serve()
    assert node.doctor().failures == ["toolkit-missing"]  # which this machine lacks
    (docker,) = (
        p for p in node.agent.api("agent/self")["config"]["Plugins"] if p["Name"] == "docker"
    )
    assert docker["Config"] == {"allow_privileged": True, "allow_runtimes": ["nomad-gpu", "nvidia"]}
    (node.agent.config_dir / "podman.hcl").unlink()
    node.install("--uninstall")
    assert files(node) == before


def test_undoing_keeps_what_was_changed_since(node):
    node.install("--guard", "--apply")
    node.shell(f"sed -i s/true/false/ {DAEMON_JSON} {node.agent.config_dir}/docker.hcl")
    node.install("--guard", "--uninstall")
    assert json.loads(files(node)[DAEMON_JSON][1]) == json.loads(DAEMON.replace("true", "false"))
    assert (node.agent.config_dir / "docker.hcl").read_text() == DOCKER.replace("true", "false")
    assert node.plugin.exists()


def test_a_file_that_cannot_be_edited_stops_it_before_any_change(node):
    node.sandbox.run(DAEMON_JSON.write_text, "{ // a comment\n}")
    before, done = files(node), node.run("install", "--guard", "--apply")
    assert (done.returncode, f"{DAEMON_JSON} cannot be edited" in done.stderr) == (1, True)
    assert files(node) == before
