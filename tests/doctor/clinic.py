"""Runs `doctor` and `install` against one test's agent, and applies what they print."""

import json
import re
import subprocess
from contextlib import suppress
from pathlib import Path

from nomad_gpu import executables
from nomad_gpu.errors import Error
from tests.support.processes import cli

PLUGIN = executables.PLUGIN


class Report:
    def __init__(self, done):
        assert not done.stderr
        self.text = done.stdout
        answer = json.loads(done.stdout)
        self.findings = answer["findings"]
        assert done.returncode == (1 if self.failures else 0)
        assert answer["ok"] == (not self.failures)
        assert all(one["fix"] for one in self.findings if one["level"] == "fail")

    def codes(self, level):
        return [one["code"] for one in self.findings if one["level"] == level]

    @property
    def failures(self):
        return self.codes("fail")

    def __getitem__(self, code):
        found = [one for one in self.findings if one["code"] == code]
        assert found, self.text
        return found[0]

    def link(self, name):
        (found,) = (one for one in self.findings if one["link"] == name)
        return found


class Clinic:
    def __init__(self, agent):
        self.agent = agent
        self.sandbox = agent.sandbox
        self.machine = agent.sandbox.machine
        self.plugin = agent.plugin_dir / PLUGIN
        self.block = agent.config_dir / "gpu.hcl"
        self.guard_file = agent.folder / "runtime.json"
        self.guard_file.write_text(json.dumps({"state_dir": str(agent.state_dir)}))
        self.environment = agent.environment | {
            "NOMAD_ADDR": agent.address,
            "NOMAD_GPU_RUNTIME_CONFIG": str(self.guard_file),
            "HOME": str(agent.folder),
            "XDG_STATE_HOME": str(agent.folder),
        }

    def run(self, *arguments, config=True, variables=None):
        """A variable given as None is unset."""
        named = ("--config", self.agent.config_dir) if config else ()
        environment = {k: v for k, v in (self.environment | (variables or {})).items() if v}
        return cli(*arguments, *named, sandbox=self.sandbox, env=environment)

    def doctor(self, *arguments, **options):
        # A loaded machine must not pass for a hung driver.
        return Report(self.run("doctor", "--json", "--timeout", 60, *arguments, **options))

    def install(self, *arguments, **options):
        done = self.run("install", *arguments, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def shell(self, command):
        options = {"shell": True, "env": self.environment, "capture_output": True, "text": True}
        done = self.sandbox.run(subprocess.run, command, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def apply(self, finding):
        """Runs the printed commands, or else puts the printed text on the line that is named."""
        for command in finding["commands"]:
            self.shell(command)
        if not finding["commands"]:
            text = re.search(r"`(.+?)`|example: (.+)\.$", finding["fix"])
            self.edit(finding, lambda _: text[1] or text[2])

    @staticmethod
    def edit(finding, change):
        file, number = Path(finding["place"]["file"]), finding["place"]["line"]
        lines = file.read_text().splitlines()
        if number:
            lines[number - 1] = change(lines[number - 1])
        else:
            lines.append(change(""))
        file.write_text("\n".join(lines) + "\n")

    def change_base(self, change):
        file = self.agent.config_dir / "00-base.json"
        base = json.loads(file.read_text())
        change(base)
        file.write_text(json.dumps(base))

    def try_to_start(self):
        """Whether the agent runs. Some mistakes stop it."""
        with suppress(Error):
            self.agent.start()
        return self.agent.running

    def serve(self):
        """Starts or restarts the agent, and waits until the scheduler has a GPU."""
        self.agent.stop()
        self.agent.start()
        self.agent.wait_for(self.agent.device_groups, "GPUs")


def hashicorp_binary(path):
    """Enough of one to be recognised: an ELF file that names the Go module."""
    module = b"path\tgithub.com/hashicorp/nomad-device-nvidia/cmd\n"
    path.write_bytes(Path("/bin/true").read_bytes() + module)
    path.chmod(0o750)


def tree(folder):
    """Everything about the files below a folder that a command could change."""

    def content(path):
        return path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()

    return {path: (path.lstat().st_mode, content(path)) for path in folder.rglob("*")}
