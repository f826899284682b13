"""The links below Nomad, on simulated machines."""

import os
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest

import nomad_gpu
from nomad_gpu.nvml import library
from nomad_gpu.sim import driver_files
from tests.doctor.clinic import Report, tree
from tests.support import jobs
from tests.support.prerequisites import need
from tests.support.waiting import until


def unload(machine):
    with machine.edit() as spec:
        spec.driver_version = None


def bind(machine, gpu, driver):
    card = machine.folder / driver_files.SYSFS / machine.spec.gpus[gpu].pci_address
    (card / "uevent").write_text(f"DRIVER={driver}\nPCI_CLASS=30000\n")


@pytest.mark.parametrize("profile", ["dual-socket-8", "a100-mig", "wsl", "jetson-orin"])
def test_a_sound_machine_lacks_only_its_agent_and_is_left_as_it_was(new_clinic, profile):
    clinic = new_clinic(profile)
    clinic.agent.add_plugin()
    before = tree(clinic.agent.folder)
    assert clinic.doctor().failures == ["agent-unreachable"]
    assert tree(clinic.agent.folder) == before
    assert not clinic.machine.holders()


def test_no_card(clinic):
    with clinic.machine.edit() as spec:
        spec.gpus, spec.driver_version = [], None
    audio = clinic.machine.folder / driver_files.SYSFS / "0000:01:00.1"
    audio.mkdir()
    (audio / "vendor").write_text("0x10de\n")
    (audio / "class").write_text("0x040300\n")
    assert clinic.doctor().failures[0] == "no-card"


@pytest.mark.parametrize(("driver", "code"), [("nouveau", "nouveau"), ("vfio-pci", "other-driver")])
def test_another_driver_has_the_card(clinic, driver, code):
    unload(clinic.machine)
    bind(clinic.machine, 0, driver)
    report = clinic.doctor()
    assert report.failures[0] == code
    assert f"{driver} is bound to 0000:01:00.0" in report[code]["message"]


def test_one_card_of_several_may_belong_to_a_virtual_machine(new_clinic):
    clinic = new_clinic("nvlink-pairs-4")
    bind(clinic.machine, 1, "vfio-pci")
    assert clinic.doctor()["other-driver"]["level"] == "warn"


def test_module_not_loaded(clinic):
    unload(clinic.machine)
    report = clinic.doctor()
    assert report.failures == ["module-not-loaded", "agent-unreachable"]
    assert report["module-not-loaded"]["commands"] == ["modprobe nvidia"]


def test_library_missing(clinic):
    clinic.agent.add_plugin({"nvml_library": str(clinic.machine.library)})
    clinic.machine.library.unlink()
    assert clinic.doctor().failures[0] == "library-missing"
    real = any(Path(place, library.SONAME).exists() for place in library.USUAL_PLACES)
    if not real:
        clinic.agent.add_plugin()
        assert "was not found" in clinic.doctor()["library-missing"]["message"]


def test_version_mismatch(clinic):
    with clinic.machine.edit() as spec:
        spec.library_version = "590.10.01"
    finding = clinic.doctor()["version-mismatch"]
    assert "library is 590.10.01 but the kernel module is 580.95.05" in finding["message"]
    assert finding["fix"].startswith("Reboot")


@pytest.mark.parametrize(
    ("node", "code"), [("nvidia-uvm", "no-uvm"), ("nvidiactl", "no-device-nodes")]
)
def test_a_missing_device_node(clinic, node, code):
    clinic.sandbox.run(Path("/dev", node).unlink)
    assert clinic.doctor().failures == [code, "agent-unreachable"]


def test_no_permission_is_judged_as_the_agents_user(clinic):
    need(clinic.sandbox.run(os.path.ismount, "/dev/nvidiactl") is False, "root that can mknod")
    clinic.sandbox.run(Path("/dev/nvidiactl").chmod, 0o660)
    assert "no-permission" not in clinic.doctor().failures
    finding = clinic.doctor("--user", "nobody")["no-permission"]
    assert finding["message"] == "the user nobody may not open /dev/nvidiactl"
    clinic.apply(finding)
    assert clinic.doctor("--user", "nobody").link("devices")["level"] == "pass"


def test_a_build_without_nvidia_support(clinic, new_folder):
    packages = new_folder()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if entry.name != "pynvml.py":
            (packages / entry.name).symlink_to(entry)
    path = f"{packages}:{Path(nomad_gpu.__file__).parents[1]}"
    main = "import sys; from nomad_gpu.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-S", "-c", main, "doctor", "--json", "--timeout=60"]
    done = clinic.sandbox.run(
        subprocess.run,
        [*command, "--config", clinic.agent.config_dir],
        env=clinic.environment | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert "nvidiaGpuSupport = true" in Report(done)["no-nvidia-support"]["fix"]


def test_a_driver_that_lists_no_gpu(clinic):
    with clinic.machine.edit() as spec:
        spec.gpus = []
    assert clinic.doctor().failures[:2] == ["no-card", "no-gpus"]


def test_a_library_that_crashes(clinic):
    clinic.machine.fault("nvmlInitWithFlags", fate="crash")
    assert "nvmlInitWithFlags" in clinic.doctor()["nvml-failed"]["message"]


def test_root_loads_no_library_that_another_user_could_swap(clinic):
    clinic.agent.add_plugin({"nvml_library": str(clinic.machine.library)})
    os.chown(clinic.machine.library.parent, 4242, -1)
    assert "can change" in clinic.doctor().link("nvml")["message"]
    assert clinic.machine.loads() == 0


def test_mig_without_slices(new_clinic):
    clinic = new_clinic("a100-mig")
    clinic.agent.add_plugin()
    with clinic.machine.edit() as spec:
        for gpu in spec.gpus:
            gpu.mig, gpu.slices = True, []
    assert clinic.doctor().failures[0] == "no-slices"


def test_a_hung_driver_does_not_hang_doctor(clinic):
    clinic.machine.fault(fate="hang")
    started = time.monotonic()
    report = clinic.doctor("--timeout", 2)
    assert time.monotonic() - started < 20
    assert report.failures[0] == "nvml-silent"
    assert report.link("settings")["level"] == "pass"
    until(lambda: not clinic.machine.holders())


def test_a_disabled_plugin_keeps_the_driver_closed_despite_another_mistake(clinic):
    clinic.agent.add_plugin({"replicas": 0, "enabled": False})
    assert clinic.doctor().failures[:2] == ["bad-setting", "disabled"]
    assert clinic.machine.loads() == 0


def test_a_release_keeps_the_driver_closed_with_or_without_the_plugin(clinic):
    clinic.serve()
    assert (
        clinic.run("release", "--state-dir", clinic.agent.state_dir, config=False).returncode == 0
    )
    loads = clinic.machine.loads()
    assert clinic.doctor().failures[0] == "released"
    clinic.agent.stop()
    report = clinic.doctor()
    assert report.failures[0] == "released"
    assert clinic.machine.loads() == loads

    clinic.agent.start()
    clinic.apply(report["released"])
    clinic.agent.wait_for(lambda: [*jobs.health(clinic.agent).values()] == [None], "a healthy GPU")
    assert clinic.doctor().failures == []


def test_an_unhealthy_gpu_is_named_with_its_reason(new_clinic):
    clinic = new_clinic("nvlink-pairs-4")
    clinic.agent.add_plugin()
    clinic.serve()
    clinic.machine.lose(2)
    uuid = clinic.machine.uuids[2]
    reason = clinic.agent.wait_for(lambda: jobs.health(clinic.agent)[uuid], "the fault")
    report = clinic.doctor()
    assert report.failures == ["gpu-unhealthy", "gpus-unschedulable"]
    assert report["gpu-unhealthy"]["message"].startswith(f"{uuid[:12]}: {reason[:15]}")
    assert "3 of 4" in report["gpus-unschedulable"]["message"]
