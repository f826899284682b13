"""A real agent with Docker, and jobs that report which GPUs they can open."""

import json
import uuid

from nomad_gpu.node import client
from nomad_gpu.pool.ids import gpu_variable, is_slot
from tests.guard.engines import IMAGE
from tests.guard.host import TIMEOUT
from tests.support import jobs
from tests.support.processes import cli

EVERY_GPU = 'env { NVIDIA_VISIBLE_DEVICES = "all" }'


class Cluster:
    def __init__(self, agent, host, docker):
        self.agent, self.host, self.docker = agent, host, docker

    def submit(self, gpus=0, *, image=IMAGE, config="", task="", group="", stay=False, count=1):
        """Submits a job that runs probe.sh, and returns its ID.

        `gpus` is a number of `device` blocks, or the text of one. With `stay` the task goes on
        running afterwards; it may be the command to run.
        """
        script = (
            "sh /probe.sh >/local/new; cat /data/file >>/local/new; mv /local/new /local/report"
        )
        last = "sleep 600" if stay is True else stay
        script = script.replace("/local", "$NOMAD_TASK_DIR") + (f"; exec {last}" if stay else "")
        blocks = gpus if isinstance(gpus, str) else "\n".join([jobs.ONE_GPU] * gpus)
        return self.agent.submit(f"""
        job "job-{uuid.uuid4().hex[:8]}" {{
          type = "batch"
          group "main" {{
            count = {count}
            restart {{ attempts = 0 }}
            reschedule {{ attempts = 0 }}
            ephemeral_disk {{ size = 20 }}
            {group}
            task "main" {{
              driver       = "docker"
              kill_signal  = "SIGKILL"
              config {{
                image        = "{image}"
                network_mode = "none"
                command      = "env"
                args         = ["PROBE={self.host.probe}", "sh", "-c", "{script}"]
                {config}
              }}
              logs {{
                disabled      = true
                max_files     = 1
                max_file_size = 1
              }}
              resources {{
                cpu    = 100
                memory = 64
                {blocks}
              }}
              {task}
            }}
          }}
        }}""")

    def allocation(self, job):
        return self.agent.wait_for(lambda: self.agent.allocations(job), "placement", TIMEOUT)[0]

    def directory(self, allocation):
        return self.agent.folder / "data/alloc" / allocation["ID"]

    def report(self, job, allocation=None):
        allocation = allocation or self.allocation(job)
        file = self.directory(allocation) / "main/local/report"
        self.agent.wait_for(
            lambda: file.exists() or jobs.in_state(self.agent, job, "failed"), "a report", TIMEOUT
        )
        assert file.exists(), self.refusal(job)
        return self.host.report(file.read_text())

    def restart(self, job):
        allocation = self.allocation(job)
        (self.directory(allocation) / "main/local/report").unlink()
        self.agent.wait_for(
            lambda: self.agent.api(f"client/allocation/{allocation['ID']}/restart", "POST", {}),
            "the restart to be accepted",
            TIMEOUT,
        )

    def wait_until_running(self, job):
        self.agent.wait_for(lambda: jobs.in_state(self.agent, job, "running"), "the task", TIMEOUT)

    def listed(self):
        return cli("list", "--state-dir", self.agent.state_dir).stdout

    def start_agent(self):
        """Returns when the plugin has started. Nomad's records may be from before a restart."""

        def plugin_has_started():
            reply = client.ask(self.agent.state_dir, client.GetStatus(), TIMEOUT)
            return reply.status.mode != "starting"

        self.agent.start()
        self.agent.wait_for(plugin_has_started, "the plugin", TIMEOUT)

    def refusal(self, job):
        """The events of a task that is expected not to start."""
        (ended, *_) = self.agent.wait_for(
            lambda: jobs.in_state(self.agent, job, "failed", "complete"), "the end", TIMEOUT
        )
        assert ended["ClientStatus"] == "failed"
        events = ended["TaskStates"]["main"]["Events"]
        return json.dumps([event["DisplayMessage"] for event in events])

    def reserved(self, job):
        """The job's GPUs. That of a slot is the one that Reserve's response named."""
        return [
            self.report(job).env[gpu_variable(key)] if is_slot(key) else key
            for key in jobs.device_ids(self.agent, self.allocation(job))
        ]

    def assert_has_only_its_own(self, job):
        report, own = self.report(job), self.reserved(job)
        assert report.opens == report.nodes == self.host.nodes_for(*own)
        for name in ("NOMAD_GPU_UUIDS", "TOOLKIT_WAS_ASKED_FOR"):
            assert sorted(report.env[name].split(",")) == sorted(own)
        return report
