"""Finding a real agent, asking it, and keeping its secrets."""

import json
import re
import shutil
import socket
import subprocess

import pytest

from nomad_gpu import executables
from nomad_gpu.executables import PLUGIN
from tests.doctor.rig import TIMEOUT
from tests.support import jobs
from tests.support.waiting import until


def pose_as_agent(rig, *flags, uid=0):
    """A process with the command line of an agent, which lasts for a `with` block."""
    if not (script := rig.directory / "agent").exists():  # an earlier shell may have yet to read it
        script.write_text("read line")
        script.chmod(0o644)
    words = ["nomad", "agent", f"-config={rig.agent.config_dir}", *flags]
    options = {"executable": "/bin/sh", "cwd": rig.directory, "user": uid, "stdin": subprocess.PIPE}
    return rig.sandbox.run(subprocess.Popen, words, **options)


def test_a_running_agents_flags_count_and_a_containers_agent_does_not(bare, new_rig):
    agent, plugins = bare.agent, bare.directory / "by flag"
    agent.arguments = ["-dev", "-config", "config", f"-plugin-dir={plugins}"]
    agent.start()
    container = new_rig()
    with pose_as_agent(container):
        bare.install(config=False)
    assert (plugins / PLUGIN).is_symlink()
    assert not any(container.agent.plugin_dir.iterdir())
    # The address comes from the config, in a network that holds this agent alone.
    report = bare.doctor(config=False, variables={"NOMAD_ADDR": None})
    assert report.failures == ["no-block", "gpus-not-shown"]
    assert report["no-block"]["commands"] == report["restart-needed"]["commands"]


def test_an_ordinary_users_process_is_not_believed_by_root(bare):
    elsewhere = bare.directory / "elsewhere"
    for uid, believed in ((0, True), (4242, False)):
        with pose_as_agent(bare, f"-plugin-dir={elsewhere}", uid=uid):
            assert (str(elsewhere) in bare.install("--dry-run")) == believed


def test_nothing_is_done_while_it_is_unclear_which_agent_is_meant(rig):
    with pose_as_agent(rig), pose_as_agent(rig):
        finding = rig.doctor(config=False)["no-config"]
        refused = rig.run("install", config=False)
    assert finding["message"].startswith("several agents are running")
    assert finding["fix"] == "Choose one with --config."
    assert rig.machine.loads() == 0  # the plugin might be disabled
    assert (refused.returncode, "several agents are running" in refused.stderr) == (1, True)


def test_a_running_agent_in_dev_mode(rig):
    agent, base = rig.agent, rig.agent.config_dir / "00-base.json"
    # The first two are the placeholders in HashiCorp's README.
    agent.add_plugin({"ignored_gpu_ids": ["uuid1", "uuid2", "", "GPU-0000"]})
    rig.serve()
    # To name one of its files is to name all of them.
    assert str(rig.plugin) not in rig.install("--config", base, "--dry-run", config=False)
    report = rig.doctor("--config", base, config=False)
    assert report.failures == []
    assert report.codes("warn") == [*["id-unmatched"] * 4, "holders-unknown", "raw-exec-unconfined"]
    assert "matches no GPU" in agent.log
    assert "as in dev mode" in report["holders-unknown"]["message"]
    assert report["holders-unknown"]["fix"] == "Run it without -dev."

    # Its own report counts for more than files that have changed since.
    agent.add_plugin({"group_by": "colour"})
    agent.api(f"node/{agent.node()['ID']}/eligibility", "POST", {"Eligibility": "ineligible"})
    report = rig.doctor()
    assert report.failures == []
    assert report["bad-setting"]["message"].startswith('after a restart: group_by = "colour"')
    agent.cli(*report["node-ineligible"]["commands"][0].split()[1:])
    assert agent.node()["SchedulingEligibility"] == "eligible"


@pytest.mark.extended
def test_a_held_gpu_under_an_agent_that_keeps_state(new_rig):
    rig = new_rig("nvlink-pairs-4", dev=False)
    agent = rig.agent
    agent.add_plugin()
    rig.serve()
    holder = jobs.start(agent, jobs.shell_job("exec sleep 600"))
    (slot,), (held,) = jobs.device_ids(agent, holder), jobs.gpu_uuids(agent, holder)
    rig.machine.set(rig.machine.uuids.index(held), cuda="miscounts")

    def assert_cuda_spares_it(report):
        assert [finding["message"] for finding in report.all_of("cuda")] == [
            "a kernel ran, and gave the right result, on 3 devices",
            f"{held[:12]}: not checked: a task holds it, or may",
        ]

    agent.stop()
    assert_cuda_spares_it(rig.doctor("--cuda"))
    agent.add_plugin({"replicas": 2})
    agent.start()

    def other_gpus_have_replicas():
        health = jobs.health(agent)
        return health.get(slot) and [*health.values()].count(None) == 6

    agent.wait_for(other_gpus_have_replicas, "replicas", TIMEOUT)
    # To doctor, an agent with other files is another agent, whatever data_dir they name. It is
    # asked about this node, whose ID is in data_dir.
    copy = shutil.copytree(agent.config_dir, rig.directory / "copy")
    report = rig.doctor("--cuda", "--config", copy, config=False)
    assert_cuda_spares_it(report)
    assert report.failures == []
    assert report.codes("warn")[:3] == ["gpu-changing", "other-agent", "gpus-changing"]
    assert holder["ID"][:8] in report["gpu-changing"]["message"]
    assert report.check("holders")["message"].endswith("1 device held")


def test_an_agent_that_has_just_started_is_waited_for(new_rig, monkeypatch):
    rig = new_rig(dev=False)
    rig.agent.add_plugin()
    rig.machine.fault("nvmlInitWithFlags", stall=2)
    with monkeypatch.context() as patch:
        patch.setattr(rig.agent, "wait_for", lambda *_: None)  # as `systemctl restart` returns
        rig.agent.start()
    report = rig.doctor()
    assert report.failures == []
    assert report.check("scheduler")["message"].startswith("Nomad can schedule 1 of 1")


def test_an_agent_known_only_by_its_own_report(rig):
    renamed = rig.directory / "scheduler"
    renamed.symlink_to(rig.agent.nomad)
    rig.agent.nomad = renamed
    rig.agent.add_plugin({"enabled": False})
    rig.agent.start()
    report = rig.doctor(config=False)
    assert report.failures == ["disabled", "gpus-not-shown"]
    assert report["disabled"]["place"] == {"file": str(rig.block), "line": 4}


def test_an_agent_as_nixos_lays_it_out_is_only_told_of_the_guard(bare):
    """One JSON file, -plugin-dir, and a wrapper in front of the plugin's script."""
    agent, option = bare.agent, "services.nomad.nvidia.guard.enable = true"
    package, plugins = bare.directory / "package", bare.directory / "nomad-plugins"
    wrapper, wrapped = package / PLUGIN, package / f".{PLUGIN}-wrapped"
    package.mkdir()
    shutil.copy(executables.find(PLUGIN), wrapped)
    wrapper.write_text(f'#!/bin/sh\nexec {wrapped} "$@"\n')
    wrapper.chmod(0o755)
    plugins.mkdir()
    (plugins / PLUGIN).symlink_to(wrapper)
    # The module writes every setting, also those that are empty.
    settings = {"state_dir": str(agent.state_dir), "ignored_gpu_ids": [], "nvml_library": ""}
    settings["access"] = "toolkit"  # as with guard.enable = false
    bare.change_base(lambda base: base.update(plugin={PLUGIN: {"config": settings}}))
    agent.arguments = [f"-config={agent.config_dir}/00-base.json", f"-plugin-dir={plugins}"]
    bare.pose_as_nixos()
    bare.serve()

    report = bare.doctor(config=False)
    assert report.failures + report.codes("warn") == ["no-isolation"], report.text
    assert option in report["no-isolation"]["fix"]
    assert not report["no-isolation"]["commands"]
    refused = bare.run("install", "--guard")
    assert (refused.returncode, refused.stdout) == (1, "")
    assert f"services.nomad.nvidia.enable = true and {option}" in refused.stderr


@pytest.mark.extended
def test_tls_acls_and_an_address_template(rig):
    agent, directory = rig.agent, rig.directory
    for kind in (["ca", "create"], ["cert", "create", "-server"], ["cert", "create", "-cli"]):
        options = {"cwd": directory, "env": agent.environment, "capture_output": True}
        rig.sandbox.run(subprocess.run, [agent.nomad, "tls", *kind], check=True, **options)
    tls = {
        "http": True,
        "verify_https_client": True,
        "ca_file": f"{directory}/nomad-agent-ca.pem",
        "cert_file": f"{directory}/global-server-nomad.pem",
        "key_file": f"{directory}/global-server-nomad-key.pem",
    }
    elsewhere = {
        "bind_addr": '{{ "127.0.0.2" }}',
        "advertise": dict.fromkeys(("http", "rpc", "serf"), "127.0.0.2"),
    }
    rig.change_base(lambda base: base.update(elsewhere, tls=tls, acl={"enabled": True}))
    variables = {
        "NOMAD_ADDR": f"https://127.0.0.2:{agent.port}",
        "NOMAD_CACERT": tls["ca_file"],
        "NOMAD_CLIENT_CERT": f"{directory}/global-cli-nomad.pem",
        "NOMAD_CLIENT_KEY": f"{directory}/global-cli-nomad-key.pem",
        "NOMAD_TLS_SERVER_NAME": "server.global.nomad",
    }
    agent.environment |= variables
    agent.address = variables["NOMAD_ADDR"]
    agent.node = lambda: {"Status": "node registration complete" in agent.log and "ready"}
    (authorities := directory / "authorities").mkdir()
    (authorities / "any-name.pem").symlink_to(tls["ca_file"])

    def doctor(**changes):
        report = rig.doctor(variables=variables | {"NOMAD_TOKEN": token} | changes)
        assert token not in report.text
        return report

    try:
        agent.start()
        token = json.loads(agent.cli("acl", "bootstrap", "-json"))["SecretID"]
        until(lambda: doctor().check("scheduler")["level"] == "pass", TIMEOUT)
        # With no variable but the token, the config gives the address and the certificates.
        assert doctor(**dict.fromkeys(variables)).failures == []
        for changes, code in (
            ({"NOMAD_TOKEN": None}, "agent-denied"),
            ({"NOMAD_CACERT": None, "NOMAD_SKIP_VERIFY": "true"}, "ok"),
            ({"NOMAD_CACERT": None, "NOMAD_CAPATH": str(authorities)}, "ok"),
            ({"NOMAD_CACERT": None}, "agent-tls"),
            ({"NOMAD_TLS_SERVER_NAME": "client.global.nomad"}, "agent-tls"),
            ({"NOMAD_ADDR": f"http://127.0.0.2:{agent.port}"}, "agent-tls"),
        ):
            assert doctor(**changes).check("agent")["code"] == code, changes
    finally:
        agent.stop()  # the fixture could not ask it for its jobs


def test_no_secret_is_printed(rig):
    (rig.agent.config_dir / "consul.hcl").write_text("consul {\n  token = hunter2\n}\n")
    address = rig.agent.address.replace("//", "//admin:hunter2@")
    with rig.sandbox.run(socket.create_server, ("127.0.0.1", rig.agent.port)):
        variables = {"NOMAD_ADDR": address, "NOMAD_TOKEN": "hunter2\nhunter2"}
        result = rig.run("--debug", "doctor", variables=variables)
    assert "consul.hcl:2" in result.stdout
    assert "malformed" in result.stdout
    assert "hunter2" not in result.stdout + result.stderr


@pytest.mark.parametrize("command", ["doctor", "install"])
def test_outside_text_is_neither_markup_nor_an_escape(bare, command):
    bare.change_base(lambda base: base.update(plugin_dir=f"{bare.directory}/[bold]\x1b[2J"))
    output = bare.run(command).stdout
    assert "[bold]\\x1b[2J" in output
    assert "\x1b" not in output


def test_the_report_fits_80_columns_but_for_commands_and_paths(bare):
    result = bare.run("doctor", "--timeout", TIMEOUT, variables={"COLUMNS": "80"})
    *lines, _, summary = result.stdout.splitlines()
    assert result.returncode == 1
    assert all(len(line) <= 80 for line in lines if not line.startswith(" " * 18))
    checks = re.findall(r"(?m)^(?:pass|warn|fail)  (\w+)", result.stdout)
    assert checks[:2] + checks[-4:] == [
        "card",
        "module",
        "agent",
        "scheduler",
        "docker",
        "isolation",
    ]
    assert re.fullmatch(r"\d failures, \d warnings?\. Start with: \w+\.", summary)
