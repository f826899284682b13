"""The NixOS module's care of the CDI file. On a real node, drain it first."""

from contextlib import contextmanager

import pytest

pytestmark = [pytest.mark.toolkit, pytest.mark.destructive]

GENERATOR = "nvidia-container-toolkit-cdi-generator.service"
FILE = "/run/cdi/nvidia-container-toolkit.json"
DROP_INS = f"/run/systemd/system/{GENERATOR}.d"
# nixpkgs' script has emptied its file by the time that nvidia-ctk fails.
FAILURE = "/bin/sh -c 'true >$RUNTIME_DIRECTORY/nvidia-container-toolkit.json; false'"


@pytest.fixture(autouse=True)
def _generated(host, node):
    node.wait_for_gpus()
    wait_until_generated(host, node)


def wait_until_generated(host, node):
    def generated():
        return node.unit("ActiveState", GENERATOR) == "active" and host.file(FILE).exists

    node.until(generated, "the generator to succeed")


@contextmanager
def broken_generator(host):
    text = f"[Service]\nExecStart=\nExecStart={FAILURE}\n"
    host.check_output(f"mkdir -p {DROP_INS}; printf %s >{DROP_INS}/broken.conf", text)
    try:
        host.check_output("systemctl daemon-reload")
        yield
    finally:
        host.check_output(f"rm {DROP_INS}/broken.conf; systemctl daemon-reload")


def test_a_stopped_generator_leaves_its_file_and_is_started_again(host, node):
    docker = node.unit("MainPID", "docker")
    host.check_output(f"systemctl stop {GENERATOR} && test -s {FILE}")
    wait_until_generated(host, node)
    assert node.unit("MainPID", "docker") == docker


def test_tasks_start_while_the_generator_fails_and_it_is_tried_again(host, node):
    good = host.file(FILE).content
    with broken_generator(host):
        assert host.run(f"systemctl restart {GENERATOR}").failed
        assert host.file(FILE).content == good
        assert "libcuda" in node.output(node.run_job("docker", "cat /proc/mounts"))
    wait_until_generated(host, node)


def test_a_deleted_file_is_written_again(host, node):
    host.check_output(f"rm {FILE}")
    wait_until_generated(host, node)


def test_the_generator_undoes_neither_a_release_nor_rmmod(host, node):
    node.nomad_gpu("release")
    try:
        host.check_output(f"systemctl stop {GENERATOR}; systemctl start nomad-gpu-cdi")
        assert node.unit("ActiveState", GENERATOR) == "inactive"
        assert node.unload_driver().succeeded
        host.check_output(f"udevadm settle; systemctl start {GENERATOR} nomad-gpu-cdi")
        assert not node.driver_is_loaded()
        # The GPUs may come back with other numbers.
        assert not host.file(FILE).exists
    finally:
        node.load_driver()
        node.nomad_gpu("resume")
    wait_until_generated(host, node)
