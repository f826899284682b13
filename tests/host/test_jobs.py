import pytest

# Opening a node that is denied gives EPERM. If no driver is behind one, the others give ENXIO.
PROBE = """echo visible=$CUDA_VISIBLE_DEVICES
for node in /dev/nvidia[0-9]*; do
  case $( (true <$node) 2>&1) in *"not permitted"*) ;; *) echo $node;; esac
done
"""


def test_job_gets_its_gpu(node, driver):
    script = 'echo "$NOMAD_GPU_UUIDS" "x$PYTHONPATH"; ls /dev/nvidiactl /dev/nvidia[0-9]*'
    allocation = node.run_job(driver, script)
    output = node.output(allocation)
    uuid, python_path, *nodes = output.split()
    (device,) = allocation["AllocatedResources"]["Tasks"]["main"]["Devices"]
    (reserved,) = device["DeviceIDs"]
    if reserved.startswith("slot-"):
        assert uuid.startswith("GPU-"), output
    else:
        assert reserved.startswith(uuid), output  # a replica's ID goes on after the UUID
    assert python_path == "x"
    if driver == "docker":
        assert len(nodes) == 2


@pytest.mark.confined
def test_raw_exec_task_opens_only_the_gpu_that_it_reserved(node):
    script = f'echo "$NOMAD_GPU_UUIDS"; {PROBE}'
    with_gpu, without = (node.start_job("raw_exec", script, gpu=gpu) for gpu in (True, False))
    uuid, *seen = node.output(node.allocation(with_gpu, "complete", "failed")).split()
    assert seen == ["visible=0", node.device_node(uuid)]
    assert node.output(node.allocation(without, "complete", "failed")).split() == ["visible="]


@pytest.mark.toolkit
def test_container_gets_the_drivers_libraries(node):
    assert "libcuda" in node.output(node.run_job("docker", "cat /proc/mounts"))


@pytest.mark.guarded
def test_guard_refuses_a_gpu_that_was_not_reserved(host, node):
    path = host.check_output("ls /dev/nvidia[0-9]*").split()[0]
    allocation = node.run_job("docker", "true", gpu=False, devices=[{"host_path": path}])
    events = [event["DisplayMessage"] for event in allocation["TaskStates"]["main"]["Events"]]
    assert allocation["ClientStatus"] == "failed"
    assert any('device "nvidia/gpu"' in event.replace("\\", "") for event in events), events
