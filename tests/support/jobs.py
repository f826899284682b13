"""Jobs for a real agent."""

import json
import uuid
from contextlib import suppress

import psutil

from nomad_gpu.node import client

ONE_GPU = 'device "nvidia/gpu" {}'


def shell_job(script, device=ONE_GPU, *, driver="raw_exec", count=1, group="", task=""):
    """`group` and `task` are more lines for those blocks."""
    command = json.dumps(script).replace("${", "$${")
    return f"""
    job "job-{uuid.uuid4().hex[:8]}" {{
      type        = "batch"
      datacenters = ["dc1"]
      group "main" {{
        count = {count}
        restart {{ attempts = 0 }}
        reschedule {{ attempts = 0 }}
        ephemeral_disk {{ size = 20 }}
        {group}
        task "main" {{
          driver = "{driver}"
          {task}
          config {{
            command = "/bin/sh"
            args    = ["-c", {command}]
          }}
          logs {{
            max_files     = 1
            max_file_size = 1
          }}
          resources {{
            cpu    = 20
            memory = 32
            {device}
          }}
        }}
      }}
    }}"""


def other_task(hook, script):
    """For `group`. With "prestart", `main` waits for it before it reserves."""
    return f"""
    task "{hook}" {{
      driver = "raw_exec"
      lifecycle {{ hook = "{hook}" }}
      config {{
        command = "/bin/sh"
        args    = ["-c", {json.dumps(script)}]
      }}
      logs {{
        max_files     = 1
        max_file_size = 1
      }}
      resources {{
        cpu    = 20
        memory = 32
      }}
    }}"""


def waiting_for(path):
    return f"until [ -e {path} ]; do sleep 0.2; done"


def start(agent, hcl, job_id=None):
    """The allocation of a job that is expected to keep running."""
    job = agent.submit(hcl, job_id)
    return agent.wait_for(lambda: in_state(agent, job, "running"), "the job")[0]


def failure(agent, job):
    """The events of a job whose task is expected not to start."""
    (ended,) = agent.wait_for(lambda: in_state(agent, job, "failed", "complete"), "the end", 90)
    assert not ended["TaskStates"]["main"]["StartedAt"]
    return json.dumps([event["DisplayMessage"] for event in ended["TaskStates"]["main"]["Events"]])


def plugin_status(agent):
    return agent.wait_for(
        lambda: client.ask(agent.state_dir, client.GetStatus()), "the plugin"
    ).status


def holders(agent):
    """As the plugin sees them: allocation IDs by device, for those that are held."""
    status = client.ask(agent.state_dir, client.GetStatus()).status
    assert not status.holders_unknown
    return {d.uuid: [one.alloc_id for one in d.holders] for d in status.devices if d.holders}


def in_state(agent, job, *states):
    return [one for one in agent.allocations(job) if one["ClientStatus"] in states]


def run(agent, hcl, task="main"):
    """The output of a job that is expected to succeed."""
    job = agent.submit(hcl)
    (allocation,) = agent.wait_for(lambda: in_state(agent, job, "complete", "failed"), "the job")
    assert allocation["ClientStatus"] == "complete", allocation["TaskStates"]
    return agent.wait_for(lambda: agent.output(allocation, task), "its output").strip()


def wait_until_blocked(agent, job):
    """Until the scheduler has given up on placing all of a job."""
    agent.wait_for(
        lambda: any(one.get("FailedTGAllocs") for one in agent.api(f"job/{job}/evaluations")),
        "placement to fail",
    )


def device_ids(agent, allocation):
    tasks = agent.api(f"allocation/{allocation['ID']}")["AllocatedResources"]["Tasks"].values()
    return [
        one for task in tasks for device in task["Devices"] or () for one in device["DeviceIDs"]
    ]


def health(agent):
    """As the scheduler sees it: None or the reason, by device ID."""
    return {
        one["ID"]: None if one["Healthy"] else one["HealthDescription"]
        for group in agent.device_groups()
        for one in group["Instances"]
    }


def process_id(agent, seconds):
    """Of the `sleep` that a task of this agent runs."""
    for child in psutil.Process(agent.process.pid).children(recursive=True):
        with suppress(psutil.Error):
            if child.cmdline() == ["sleep", seconds]:
                return child.pid
    return None
