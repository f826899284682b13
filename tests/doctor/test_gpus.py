"""What doctor says of the GPUs themselves, and `--cuda`."""

import os

import pytest

from tests.support import jobs


@pytest.fixture
def four(new_clinic):
    clinic = new_clinic("nvlink-pairs-4", dev=False)
    clinic.agent.add_plugin()
    return clinic


def of_cuda(report):
    return [one for one in report.findings if one["link"] == "cuda"]


def test_a_missing_card_a_card_with_no_slices_and_a_degraded_gpu(four):
    machine = four.agent.sandbox.machine
    machine.set(0, listed=False)
    machine.set(1, mig=True)
    machine.set(2, remap_pending=True)
    report = four.doctor()
    assert report["card-missing"]["level"] == "fail"
    assert machine.spec.gpus[0].pci_address in report["card-missing"]["message"]
    assert report["no-slices"]["level"] == report["gpu-degraded"]["level"] == "warn"


def test_every_remedy_is_given_and_a_log_that_cannot_be_read_is_said(four):
    agent, machine = four.agent, four.agent.sandbox.machine
    agent.sandbox.run(os.unlink, "/dev/kmsg")
    machine.set(0, remap_failed=True)
    four.serve()
    machine.xid(0, 64)
    report = four.doctor()
    fixes = [one["fix"][:13] for one in report.findings if one["code"] == "gpu-unhealthy"]
    assert fixes == ["Have the GPU ", "Reset the GPU"]
    assert "CAP_SYSLOG" in report["no-kernel-log"]["fix"]


def test_cuda_is_tried_on_each_gpu_and_its_failures_are_explained(four):
    machine = four.agent.sandbox.machine
    machine.set(0, cuda_error=802)
    machine.set(1, cuda="miscounts")
    machine.set(2, cuda="hangs")
    assert not of_cuda(four.doctor())
    report = four.doctor("--cuda", "--timeout=2")
    found = {one["code"]: one for one in of_cuda(report)}
    assert found["ok"]["message"].endswith("on 1 device")
    assert "nvidia-fabricmanager" in found["cuda-failed"]["fix"]
    for gpu, code in enumerate(("cuda-failed", "cuda-wrong", "cuda-hangs")):
        assert found[code]["message"].startswith(machine.uuids[gpu][:12])


def test_cuda_leaves_a_held_gpu_alone_even_while_the_agent_is_down(four):
    agent, machine = four.agent, four.agent.sandbox.machine
    four.serve()
    (held,) = jobs.device_ids(agent, jobs.start(agent, jobs.shell_job("exec sleep 600")))
    machine.set(machine.uuids.index(held), cuda="miscounts")
    running = four.doctor("--cuda")
    agent.stop()
    down = four.doctor("--cuda")
    (agent.state_dir / "ledger.json").write_text("{")
    assert [one["code"] for one in of_cuda(four.doctor("--cuda"))] == ["not-checked"]
    agent.start()
    for report in (running, down):
        assert [one["message"] for one in of_cuda(report)][1:] == [
            f"{held[:12]}: not checked: a task holds it, or may"
        ]


def test_slots_are_recommended_and_their_need_of_holders_is_said(new_clinic):
    clinic = new_clinic("nvlink-pairs-4")
    clinic.agent.add_plugin()
    assert 'placement = "best-linked"' in clinic.doctor()["best-linked-helps"]["fix"]
    clinic.agent.add_plugin({"placement": "best-linked"})
    clinic.serve()
    report = clinic.doctor()
    assert "no GPU is chosen for its links" in report["holders-unknown"]["message"]
    assert "placement" not in {one["link"] for one in report.findings}
