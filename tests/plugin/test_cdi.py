"""A GPU that NVIDIA's runtime would not find in its CDI files.

tests/unit/doctor/test_engine_checks.py has the rule, for each engine and each mode of the toolkit.
"""

import json
import shutil
from pathlib import Path

from nomad_gpu.node.cdi_report import TOOLKIT_CONFIG
from tests.support import metrics
from tests.unit.doctor.conftest import serve_json  # noqa: F401

CDI_FILE = Path("/run/cdi/nvidia.json")


def write_cdi_file(plugin, gpus):
    edits = lambda gpu: {"deviceNodes": [{"path": f"/dev/nvidia{gpu.minor}"}]}  # noqa: E731
    libcuda = plugin.machine.library.with_name("libcuda.so.1")
    document = {
        "kind": "nvidia.com/gpu",
        "devices": [{"name": gpu.uuid, "containerEdits": edits(gpu)} for gpu in gpus],
        "containerEdits": {"mounts": [{"hostPath": str(libcuda)}]},
    }
    plugin.sandbox.run(CDI_FILE.parent.mkdir, exist_ok=True)
    plugin.sandbox.run(CDI_FILE.write_text, json.dumps(document))


def test_it_is_degraded_until_a_cdi_file_names_it(new_plugin, serve_json):  # noqa: F811
    runtimes = {"nvidia": {"path": "/usr/bin/nvidia-container-runtime"}}
    info = {"Runtimes": runtimes, "DefaultRuntime": "runc"}
    docker = serve_json(answers := {"/info": info})
    plugin = new_plugin("nvlink-pairs-4", files=True, environment={"DOCKER_HOST": docker})
    plugin.sandbox.hide(TOOLKIT_CONFIG.parent)
    plugin.sandbox.run(TOOLKIT_CONFIG.write_text, '[nvidia-container-runtime]\nmode = "cdi"\n')
    *named, last = gpus = plugin.machine.spec.gpus
    write_cdi_file(plugin, named)
    metrics.start(plugin)

    plugin.wait_for(lambda: plugin.degraded == {last.uuid: "cdi-stale"})
    assert "no CDI file names it" in " ".join(plugin.cli("list").stdout.split())
    assert len(plugin.logged("no CDI file names it", code="cdi-stale", gpu=last.uuid)) == 1
    assert metrics.values(plugin, "degraded_info", code="cdi-stale", uuid=last.uuid) == [1]
    assert len(plugin.healthy) == 4

    # An engine that does not answer has mended nothing.
    answers["/info"], spent = 500, plugin.process.cpu_times().children_user
    write_cdi_file(plugin, named)
    plugin.wait_for(lambda: plugin.process.cpu_times().children_user > spent)
    plugin.wait_for_polls()
    assert plugin.degraded == {last.uuid: "cdi-stale"}
    answers["/info"] = info

    plugin.sandbox.run(shutil.rmtree, CDI_FILE.parent)
    plugin.wait_for(lambda: len(plugin.degraded) == 4)
    write_cdi_file(plugin, gpus)
    plugin.wait_for(lambda: not plugin.degraded)
    assert plugin.logged("containers can be given GPUs again")

    # While no file changes, no child is started, and the plugin has not loaded what one needs.
    spent = plugin.process.cpu_times().children_user
    plugin.wait_for_polls(24)
    assert plugin.process.cpu_times().children_user == spent
    assert not [each.path for each in plugin.process.memory_maps() if "yaml" in each.path]
