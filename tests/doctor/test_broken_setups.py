"""Each set-up leaves real Nomad without a GPU. Doctor names it, and its fix gives Nomad one."""

import re
import shutil
import sys

import pytest

from nomad_gpu.errors import Error
from nomad_gpu.sim import nomad_binary
from tests.doctor.clinic import PLUGIN
from tests.support.prerequisites import obtain
from tests.support.waiting import holds

# A plugin that outranks ours, as HashiCorp's 1.x does. Its block leaves it without GPUs.
RIVAL = f"""#!{sys.executable}
import nomad_gpu, nomad_gpu.nomad.main as entry
nomad_gpu.__version__ = "99.0.0"
entry.main()
"""


def folder_missing(clinic):
    shutil.rmtree(clinic.agent.plugin_dir)


def folder_empty(clinic):
    clinic.plugin.unlink()


def plugin_missing(clinic):
    clinic.plugin.unlink()
    (clinic.agent.plugin_dir / "plugin.zip").touch()


def source_checkout(clinic):
    clinic.plugin.unlink()
    (clinic.plugin / ".git").mkdir(parents=True)


def subfolder(clinic):
    (clinic.agent.plugin_dir / "bin").mkdir()
    clinic.plugin.rename(clinic.agent.plugin_dir / "bin" / PLUGIN)


def not_executable(clinic):
    script = clinic.plugin.read_bytes()
    clinic.plugin.unlink()
    clinic.plugin.write_bytes(script)


def dangling_link(clinic):
    clinic.plugin.unlink()
    clinic.plugin.symlink_to(clinic.agent.folder / "old-venv" / PLUGIN)


def dangling_link_of_another_plugin(clinic):
    (clinic.agent.plugin_dir / "some driver").symlink_to(clinic.agent.folder / "gone")


def cannot_run(clinic):
    script = clinic.plugin.read_text().partition("\n")[2]
    clinic.plugin.unlink()
    clinic.plugin.write_text(f"#!{clinic.agent.folder}/removed/python\n{script}")
    clinic.plugin.chmod(0o755)


def label_mismatch(clinic):
    clinic.block.write_text(clinic.block.read_text().replace(PLUGIN, "nvidia"))


def no_block(clinic):
    clinic.block.unlink()


def disabled(clinic):
    clinic.agent.add_plugin({"enabled": False})


def bad_setting(clinic):
    clinic.agent.add_plugin({"fingerprint_period": 60})


def two_plugins(clinic):
    rival = clinic.agent.plugin_dir / "nvidia-gpu"
    rival.write_text(RIVAL)
    rival.chmod(0o755)
    block = 'plugin "nvidia-gpu" { config { enabled = false } }'
    (clinic.agent.config_dir / "old.hcl").write_text(block)


def diagnose(clinic, code):
    if clinic.try_to_start():
        holds(lambda: not clinic.agent.device_groups(), 0.5)
    report = clinic.doctor()
    assert not (clinic.agent.running and clinic.agent.device_groups())
    assert report.failures[0] == code, report.text
    return report[code]


def recovers(clinic):
    clinic.serve()
    assert clinic.doctor().failures == []


@pytest.mark.parametrize(
    "spoil",
    [
        folder_missing,
        folder_empty,
        plugin_missing,
        source_checkout,
        subfolder,
        not_executable,
        dangling_link,
        dangling_link_of_another_plugin,
        cannot_run,
        label_mismatch,
        no_block,
        disabled,
        bad_setting,
        two_plugins,
    ],
)
def test_the_printed_fix_gives_nomad_a_gpu(clinic, spoil):
    spoil(clinic)
    code = spoil.__name__.partition("_of_")[0].replace("_", "-")
    clinic.apply(diagnose(clinic, code))
    recovers(clinic)


def test_everything_ignored(clinic):
    (uuid,) = clinic.machine.uuids
    clinic.agent.add_plugin({"ignored_gpu_ids": [uuid]})
    finding = diagnose(clinic, "all-ignored")
    assert "out of ignored_gpu_ids" in finding["fix"]
    clinic.edit(finding, lambda line: line.replace(f'"{uuid}"', ""))
    recovers(clinic)


def test_a_byte_order_mark(clinic):
    text = clinic.block.read_text()
    clinic.block.write_text(text, encoding="utf-8-sig")
    finding = diagnose(clinic, "config-encoding")
    assert finding["place"] == {"file": str(clinic.block), "line": 1}
    assert "UTF-8, without a byte-order mark" in finding["fix"]
    clinic.block.write_text(text, encoding="utf-8")
    recovers(clinic)


def test_a_syntax_error_is_placed_and_the_other_checks_go_on(clinic):
    clinic.block.write_text(f'plugin "{PLUGIN}" {{\n  config {{\n    group_by = model\n  }}\n}}\n')
    finding = diagnose(clinic, "config-syntax")
    assert re.search(r"gpu.hcl: At 3:", clinic.agent.log)
    report = clinic.doctor()
    assert [report.link(name)["level"] for name in ("devices", "plugin")] == ["pass", "pass"]
    assert clinic.machine.loads() == 0  # the file might have said `enabled = false`
    assert report.link("settings")["code"] == "not-checked"  # and not "no block"
    clinic.edit(finding, lambda line: line.replace("model", '"model"'))
    recovers(clinic)


def test_plugin_dir_names_the_plugin_itself(clinic):
    file = clinic.agent.config_dir / "dir.hcl"
    file.write_text(f'plugin_dir = "{clinic.plugin}"\n')
    clinic.edit(diagnose(clinic, "folder-unusable"), lambda line: line.replace(f"/{PLUGIN}", ""))
    recovers(clinic)


def test_a_relative_plugin_dir(clinic):
    (clinic.agent.config_dir / "dir.hcl").write_text('plugin_dir = "plugins"\n')
    absolute = f'"{clinic.agent.plugin_dir}"'
    clinic.edit(diagnose(clinic, "no-plugin-dir"), lambda line: line.replace('"plugins"', absolute))
    recovers(clinic)


def test_client_mode_off(new_clinic):
    clinic = new_clinic(dev=False)
    agent = clinic.agent
    agent.add_plugin()
    clinic.change_base(lambda base: base["client"].pop("enabled"))
    agent.node = lambda: {"Status": agent.api("status/leader") and "ready"}  # a server has none
    agent.start()
    del agent.node
    assert agent.api("nodes") == []
    report = clinic.doctor()
    assert report.failures == ["client-off"]
    clinic.apply(report["client-off"])
    recovers(clinic)


def test_an_old_nomad_needs_no_block(new_clinic):
    clinic = new_clinic(binary=obtain(nomad_binary.obtain, "1.4.9"))
    clinic.agent.add_plugin()
    clinic.block.unlink()
    clinic.serve()
    report = clinic.doctor()
    assert report.failures == []
    assert report["no-block"]["level"] == "warn"


def test_nomad_and_doctor_agree_on_untidy_config(bare):
    """Folders in order, HCL and JSON, data_dir, comments, heredocs, quoted keys and CRLF."""
    agent, later = bare.agent, bare.agent.folder / "later"
    later.mkdir()
    bare.change_base(lambda base: base.pop("plugin_dir"))
    (agent.config_dir / "Z.hcl").write_text('plugin "nvidia-gpu" { config { enabled = false } }')
    (agent.config_dir / "a.hcl").write_bytes(
        b'/* plugin_dir = "/a" */\r\n"client" {\r\n  "enabled" = false // no effect\r\n'
        b'  meta { note = <<EOT\r\nplugin_dir = "/b" }\r\nNOT_EOT\r\nEOT\r\n'
        b'  path = "C:\\\\" }\r\n}\r\n'
    )
    (agent.config_dir / "b.hcl.bak").write_text('plugin_dir = "/c"')
    settings = '{"replicas": "3", "cuda_visible_devices": "true",}'
    (later / "1.json").write_text(f'{{"plugin": [{{"nvidia-gpu": [{{"config": {settings}}}]}}]}}')
    (later / "2.hcl").write_text('plugin "nvidia-gpu" {}')
    agent.arguments += [f"-config={later}"]

    bare.install("--config", agent.config_dir, "--config", later, config=False)
    assert (agent.folder / "data/plugins/nvidia-gpu").is_symlink()
    written = bare.doctor("--config", agent.config_dir, "--config", later, config=False)
    assert written.failures == ["agent-unreachable"]
    bare.serve()
    assert len(agent.device_groups()[0]["Instances"]) == 3
    running = bare.doctor(config=False)
    assert running.failures == []
    # There is no "restart-needed", so the files match the agent's report.
    assert running.codes("warn") == ["setting-lost", "holders-unknown", "no-isolation"]


def test_nomad_refuses_an_unknown_setting_and_drops_a_stray_one(clinic):
    clinic.block.write_text(
        f'plugin "{PLUGIN}" {{\n enabled = false\n config {{ replica = 2 }}\n}}'
    )
    with pytest.raises(Error, match="Nomad exited"):
        clinic.agent.start()
    report = clinic.doctor()
    assert report["bad-setting"]["message"] == '"replica" is not a setting'
    assert report["stray-setting"]["place"]["line"] == 2
    clinic.edit(report["bad-setting"], lambda _: "")
    recovers(clinic)
