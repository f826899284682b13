"""Measures `nomad-gpu run` under a real agent, for docs/performance.md."""

import os
import random
import statistics
import subprocess
import time

from ci.bench.holders import agent_on_h100s
from ci.bench.plugin import show
from nomad_gpu import executables
from nomad_gpu.sim.agent import Agent

RUNS, OUTPUT_MIB = 20, 100
# With this, the node deletes a job's logs as soon as the job has ended.
NEARLY_FULL_DISK = "client { gc_disk_usage_threshold = 0.0001 }"


def measure(agent: Agent, *command: str) -> tuple[bytes, float, float]:
    """On an idle node: its stdout, its seconds, and those for which the GPU stayed held after."""
    words = [str(executables.find("nomad-gpu")), "run", "--", *command]
    variables = {"NOMAD_ADDR": agent.address, "PATH": os.environ["PATH"]}
    started = time.monotonic()
    client = agent.sandbox.run(
        lambda: subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, env=variables
        )
    )
    output, _ = client.communicate()
    ended = time.monotonic()
    assert client.returncode == 0
    agent.wait_for(
        lambda: all(each["ClientStatus"] == "complete" for each in agent.api("allocations")),
        "the GPU to be free",
    )
    return output, ended - started, time.monotonic() - ended


def main() -> None:
    with agent_on_h100s({}, config=NEARLY_FULL_DISK) as agent:
        _, seconds, held = zip(*(measure(agent, "true") for _ in range(RUNS)), strict=True)
        data = random.Random(0).randbytes(OUTPUT_MIB * 2**20)
        (file := agent.folder / "output").write_bytes(data)
        output, output_seconds, _ = measure(agent, "cat", str(file))
    show(f"run -- true, median of {RUNS}", statistics.median(seconds), "s", 2)
    show("The slowest", max(seconds), "s", 2)
    show("Until its GPU is free again, median", statistics.median(held), "s")
    show(f"run with {OUTPUT_MIB} MiB of output", output_seconds, "s")
    show("Outputs that were not whole", int(output != data), "", 0)


if __name__ == "__main__":
    main()
