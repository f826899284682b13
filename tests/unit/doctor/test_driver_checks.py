"""The checks below Nomad, and those of GPU memory and CUDA."""

from pathlib import Path

import pytest
from msgspec.structs import replace

import nomad_gpu
from nomad_gpu.agent import users
from nomad_gpu.agent.config import Place, PluginBlock
from nomad_gpu.doctor.checks import cuda, driver, memory
from nomad_gpu.doctor.facts import nvml as nvml_facts
from nomad_gpu.doctor.facts.cuda import CudaFacts, CudaOutcome
from nomad_gpu.doctor.facts.nvml import NvmlFacts
from nomad_gpu.gpu.model import GIB, MIB
from nomad_gpu.health import reasons
from nomad_gpu.node import client
from nomad_gpu.node.snapshot import DriverLimits
from nomad_gpu.pool.holds import Holder
from nomad_gpu.pool.memory import MemoryReservation, MemoryUsage, Overrun
from nomad_gpu.settings import Settings
from nomad_gpu.tasks import problems
from tests.unit.doctor.records import (
    ADDRESS,
    GPU_A,
    GPU_B,
    SHORT_A,
    SHORT_B,
    device,
    host,
    nvml,
    summary,
    unavailable,
)

NO_DRIVER = unavailable(reasons.MODULE_NOT_LOADED)


@pytest.mark.parametrize(
    ("drivers", "expected", "words"),
    [
        ({ADDRESS: "nvidia", "0000:02:00.0": None}, "pass ok", "2 NVIDIA GPUs"),
        ({ADDRESS: None}, "fail card-missing", f"{ADDRESS}: the GPU is on the PCI bus, but no"),
        ({}, "fail no-card", "no NVIDIA GPU"),
        ({ADDRESS: "nouveau"}, "fail nouveau", f"nouveau is bound to {ADDRESS}"),
        ({ADDRESS: "NovaCore"}, "fail nouveau", "blacklist nova_core"),
        ({ADDRESS: "vfio-pci"}, "fail other-driver", f"vfio-pci is bound to {ADDRESS}"),
        ({ADDRESS: "vfio-pci", "0000:02:00.0": "nvidia"}, "warn other-driver", ADDRESS),
    ],
)
def test_the_pci_bus(drivers, expected, words):
    (finding,) = driver.pci_bus(host(pci_drivers=drivers), NO_DRIVER)
    assert summary([finding]) == [expected]
    assert words in f"{finding.message} {finding.commands}"


@pytest.mark.parametrize(("platform", "facts"), [("WSL", NO_DRIVER), (None, nvml(device()))])
def test_a_platform_may_have_gpus_without_the_bus_or_the_module(platform, facts):
    machine = host(pci_drivers={}, module_version=None, platform=platform)
    findings = *driver.pci_bus(machine, facts), *driver.kernel_module(machine, facts)
    assert summary(findings) == ["pass ok", "pass ok"]


def test_a_module_that_is_not_loaded_is_one_failure_and_not_three():
    machine = host(module_version=None, device_nodes=())
    (finding,) = driver.kernel_module(machine, NO_DRIVER)
    assert (finding.code, finding.commands) == ("module-not-loaded", ("modprobe nvidia",))
    later = *driver.device_nodes(machine), *driver.nvml_library(machine, NO_DRIVER, 5)
    assert summary(later) == ["warn not-checked", "warn not-checked"]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "pass ok"),
        ({"device_nodes": ("/dev/nvidia0", "/dev/nvidiactl")}, "fail no-uvm"),
        ({"device_nodes": ("/dev/nvidia0", "/dev/nvidia-uvm")}, "fail no-device-nodes"),
        ({"device_nodes": (), "platform": "Jetson"}, "pass ok"),
        ({"denied_nodes": ("/dev/nvidiactl",)}, "fail no-permission"),
        ({"denied_nodes": ("/dev/nvidia0",)}, "warn no-permission"),
        ({"denied_nodes": ("/dev/nvidia0", "/dev/nvidia1")}, "fail no-permission"),
    ],
)
def test_device_nodes(changes, expected):
    assert summary(driver.device_nodes(host(**changes))) == [expected]


@pytest.mark.parametrize(
    ("reason", "code"),
    [
        (reasons.NO_BINDING, "no-nvidia-support"),
        (reasons.NO_LIBRARY, "library-missing"),
        (reasons.BAD_LIBRARY, "library-missing"),
        (reasons.STUB_LIBRARY, "library-stub"),
        (reasons.NO_GPUS, "no-gpus"),
        (reasons.VERSION_MISMATCH, "version-mismatch"),
        (reasons.INIT_FAILED, "no-permission"),
        (reasons.WORKER_FAILED, "nvml-failed"),
    ],
    ids=lambda value: getattr(value, "code", ""),
)
def test_why_nvml_cannot_be_used_is_given_with_its_remedy(reason, code):
    (finding,) = driver.nvml_library(host(), unavailable(reason), 5)
    assert (finding.level, finding.code, finding.message) == ("fail", code, reason.what)
    assert finding.fix.lower() == f"{reason.remedy}.".lower()


@pytest.mark.parametrize(
    ("facts", "expected", "words"),
    [
        (nvml(device()), "pass ok", "the running plugin sees 1 GPU, with driver 580.95.05"),
        (nvml(device(), from_plugin=False), "pass ok", "NVML sees 1 GPU"),
        (NvmlFacts(Path("/s"), timed_out=True), "fail nvml-silent", "did not answer in 5 s"),
        (nvml(mode="starting"), "fail nvml-silent", "not answered yet"),
        (nvml(mode="disabled"), "warn not-checked", "the plugin is disabled"),
        (NvmlFacts(Path("/s"), not_asked="try sudo"), "warn not-checked", "try sudo"),
    ],
)
def test_whether_nvml_answers(facts, expected, words):
    (finding,) = driver.nvml_library(host(), facts, 5)
    assert summary([finding]) == [expected]
    assert words in finding.message


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        (nomad_gpu.__version__, []),
        ("0.0.1", ["warn restart-needed"]),
        (None, ["warn restart-needed"]),
    ],
)
def test_a_plugin_of_another_version_calls_for_a_restart(monkeypatch, tmp_path, version, expected):
    def ask(*_):
        if version is None:
            raise client.OtherVersionError("its reply cannot be read", "restart the agent")
        return client.Reply(nvml(device(), version=version).status)

    monkeypatch.setattr(client, "ask", ask)
    facts = nvml_facts.gather([tmp_path], Settings(), users.by_id(0), None, 5)
    assert summary(driver.plugin_version(facts)) == expected
    assert (facts.status is None) == (version is None)  # and NVML is not asked behind its back


@pytest.mark.parametrize(
    ("facts", "expected", "start"),
    [
        (nvml(device()), "pass ok", "1 device to offer"),
        (
            nvml(device(GPU_A, reasons.LOST)),
            "fail gpu-unhealthy",
            f"{SHORT_A}: {reasons.LOST.what}",
        ),
        (nvml(device(degraded=(reasons.REMAP_PENDING,))), "warn gpu-degraded", SHORT_A),
        (nvml(device(GPU_A, reasons.CORDONED)), "warn gpu-cordoned", SHORT_A),
        (nvml(device(GPU_A, reasons.CHANGING_LISTING)), "warn gpu-changing", SHORT_A),
        (nvml(unidentified_gpus={3: reasons.LOST}), "fail gpu-unhealthy", "GPU 3: "),
        (nvml(unoffered={GPU_B: reasons.NO_MIG_DEVICES}), "fail no-slices", SHORT_B),
        (nvml(device(), unoffered={GPU_B: reasons.NO_MIG_DEVICES}), "warn no-slices", SHORT_B),
        (nvml(device(), unoffered={ADDRESS: reasons.NOT_LISTED}), "fail card-missing", ADDRESS),
        (nvml(device(), unoffered={ADDRESS: reasons.NO_DRIVER}), "fail card-missing", ADDRESS),
        (NO_DRIVER, "warn not-checked", "not checked"),
    ],
)
def test_gpus(facts, expected, start):
    (finding,) = driver.gpus(facts, "nomad-gpu", None)
    assert summary([finding]) == [expected]
    assert finding.message.startswith(start)


def test_each_reason_is_given_once_with_all_its_devices_and_its_own_remedy():
    facts = nvml(device(GPU_A, reasons.REMAP_FAILED, reasons.LOST), device(GPU_B, reasons.LOST))
    remap, lost = driver.gpus(facts, "nomad-gpu", None)
    assert remap.message.startswith(f"{SHORT_A}: ")
    assert lost.message.startswith(f"{SHORT_A}, {SHORT_B}: ")
    assert (remap.fix[1:-1], lost.fix[1:-1]) == (
        reasons.REMAP_FAILED.remedy[1:],
        reasons.LOST.remedy[1:],
    )


def test_ignoring_every_gpu_fails_at_the_line_of_the_setting():
    block = PluginBlock(places={"ignored_gpu_ids": Place("gpu.hcl", 4)})
    facts = nvml(mode="all-ignored", unmatched=(("ignored_gpu_ids", "uuid1"),))
    unmatched, ignored = driver.gpus(facts, "nomad-gpu", block)
    assert summary([unmatched, ignored]) == ["warn id-unmatched", "fail all-ignored"]
    assert ignored.place == Place("gpu.hcl", 4)
    assert "out of ignored_gpu_ids" in ignored.fix


def test_a_release_names_the_state_dir_only_if_it_is_not_the_default():
    released = replace(nvml(mode="released"), released=True)
    (usual,) = driver.gpus(released, "nomad-gpu", None)
    (other,) = driver.gpus(replace(released, state_dir=Path("/a b")), "nomad-gpu", None)
    assert usual.commands == ("nomad-gpu resume",)
    assert other.commands == ("nomad-gpu resume --state-dir '/a b'",)


HOLDER = Holder("default", "train", "main", "12345678-0000")
RESERVED = (MemoryReservation(HOLDER, GIB),)
NOT_KILLED = (Overrun(HOLDER, GIB, 2 * GIB, 0.0, "it uses MPS"),)


@pytest.mark.parametrize(
    ("usage", "status", "expected"),
    [
        (None, {}, []),
        (MemoryUsage(8, RESERVED), {}, ["pass ok"]),
        (MemoryUsage(8, measured=False), {}, ["warn limits-not-kept"]),
        (MemoryUsage(8, others_bytes=500 * MIB), {}, ["warn memory-taken"]),
        (MemoryUsage(8, RESERVED, NOT_KILLED), {}, ["warn limits-not-kept"]),
        (
            MemoryUsage(8, others_bytes=2 * GIB, unlisted_bytes=2 * GIB),
            {},
            ["warn limits-not-kept"],
        ),
        (MemoryUsage(8, (MemoryReservation(HOLDER, GIB, 1, "MPS"),)), {}, ["warn limits-not-kept"]),
        (MemoryUsage(8, (), NOT_KILLED), {}, ["pass ok"]),  # that allocation has stopped since
        (MemoryUsage(8), {"limits_problem": problems.MAY_NOT_KILL}, ["warn limits-not-kept"]),
        (
            MemoryUsage(8, RESERVED, NOT_KILLED),
            {"limits_problem": problems.MAY_NOT_KILL, "config": {"memory_overrun": "warn"}},
            ["pass ok"],
        ),
    ],
)
def test_memory_limits(usage, status, expected):
    assert summary(memory.limits(nvml(device(memory_account=usage), **status))) == expected


@pytest.mark.parametrize("used", [None, 0, MIB])
def test_a_limit_is_promised_only_where_a_tasks_memory_can_be_seen(used):
    usage = MemoryUsage(8, (MemoryReservation(HOLDER, GIB, used),))
    (finding,) = memory.limits(nvml(device(memory_account=usage)))
    assert ("are killed" in finding.message) == bool(used)


@pytest.mark.parametrize(
    ("outcome", "expected", "words"),
    [
        (CudaOutcome(failed_call="cuInit", code=802), "fail cuda-failed", "nvidia-fabricmanager"),
        (CudaOutcome(failed_call="cuInit", code=7), "fail cuda-failed", "error 7, in cuInit"),
        (CudaOutcome(error="no libcuda"), "fail cuda-failed", "no libcuda"),
        (CudaOutcome(wrong_result=True), "fail cuda-wrong", "wrong result"),
        (CudaOutcome(timed_out=True), "fail cuda-hangs", "in 30 s"),
        (CudaOutcome(skipped="a task holds it"), "warn not-checked", "a task holds it"),
    ],
)
def test_cuda(outcome, expected, words):
    worked, other = cuda.kernel_runs(CudaFacts({GPU_A: outcome, GPU_B: CudaOutcome()}, 30))
    assert summary([worked, other]) == ["pass ok", expected]
    assert worked.message.endswith("on 1 device")
    assert other.message.startswith(f"{SHORT_A}: ")
    assert words in f"{other.message} {other.fix}"


def test_cuda_with_no_device_to_try():
    assert summary(cuda.kernel_runs(CudaFacts({}, 30))) == ["warn not-checked"]


@pytest.mark.parametrize(
    ("driver", "words"),
    [
        (DriverLimits("the driver is older than R615"), ["does not limit"]),
        (DriverLimits(), ["not proven"]),
        (DriverLimits(None, {"a": None, "b": None}), ["the driver limits the GPU memory of 2"]),
        (DriverLimits(None, {"a": None, "b": "why"}), ["the driver limits", "of 1 task: why"]),
    ],
)
def test_it_says_whose_memory_limit_is_in_force_and_passes(driver, words):
    facts = nvml(device(memory_account=MemoryUsage(8)), driver_limits=driver)
    *findings, _ = memory.limits(facts)
    assert summary(findings) == ["pass ok"] * len(words)
    assert all(each in finding.message for each, finding in zip(words, findings, strict=True))
    assert not [*memory.limits(nvml(device(), driver_limits=driver))]
