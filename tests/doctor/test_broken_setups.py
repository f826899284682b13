"""Each set-up leaves real Nomad without a GPU. Doctor names it, and its fix gives Nomad one.

tests/unit/doctor/test_plugin_checks.py has every other broken set-up, without an agent.
"""

import re
import subprocess
import sys
from contextlib import suppress

import pytest

from nomad_gpu.agent import config_files
from nomad_gpu.errors import Error
from nomad_gpu.executables import PLUGIN
from tests.support.marks import extended

# A plugin whose version outranks ours, as HashiCorp's 1.x does.
HIGHER_VERSION = f"""#!{sys.executable}
import nomad_gpu, nomad_gpu.nomad.main as entry
nomad_gpu.__version__ = "99.0.0"
entry.main()
"""


def source_checkout(rig):
    rig.plugin.unlink()
    (rig.plugin / ".git").mkdir(parents=True)


def dangling_link(rig):
    (rig.agent.plugin_dir / "some driver").symlink_to(rig.directory / "gone")


def label_mismatch(rig):
    rig.block.write_text(rig.block.read_text().replace(PLUGIN, "nvidia"))


def bad_setting(rig):
    rig.agent.add_plugin({"fingerprint_period": 60})


def two_plugins(rig):
    other = rig.agent.plugin_dir / "nvidia-gpu"
    other.write_text(HIGHER_VERSION)
    other.chmod(0o755)
    block = 'plugin "nvidia-gpu" { config { enabled = false } }'
    (rig.agent.config_dir / "old.hcl").write_text(block)


@pytest.mark.parametrize(
    "break_it",
    [two_plugins, bad_setting, *map(extended, [source_checkout, dangling_link, label_mismatch])],
)
def test_the_printed_fix_gives_nomad_a_gpu(rig, break_it):
    break_it(rig)
    with suppress(Error):  # some mistakes stop the agent
        rig.agent.start()
    report, code = rig.doctor(), break_it.__name__.replace("_", "-")
    assert report.failures[0] == code, report.text
    assert not (rig.agent.running and rig.agent.device_groups())
    rig.apply(report[code])
    rig.serve()
    assert rig.doctor().failures == []


def test_a_syntax_error_is_placed_and_the_other_checks_go_on(rig):
    rig.block.write_text(f'plugin "{PLUGIN}" {{\n  config {{\n    group_by = model\n  }}\n}}\n')
    with pytest.raises(Error, match="Nomad exited"):
        rig.agent.start()
    assert re.search(r"gpu.hcl: At 3:", rig.agent.log)
    report = rig.doctor()
    assert report.failures[0] == "config-syntax"
    assert report["config-syntax"]["place"] == {"file": str(rig.block), "line": 3}
    assert [report.check(name)["level"] for name in ("devices", "plugin")] == ["pass", "pass"]
    assert rig.machine.loads() == 0  # the file might have said `enabled = false`


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
def test_nomad_and_doctor_refuse_the_same_encodings(nomad, sandbox_for, tmp_path, encoding):
    text = '# café\r\ndata_dir = "/a"\r\nclient { enabled = true }\r\n'
    (file := tmp_path / "a.hcl").write_bytes(text.encode(encoding))
    command = [nomad, "config", "validate", file]
    result = sandbox_for(None).run(subprocess.run, command, capture_output=True, env={})
    codes = [problem.code for problem in config_files.load([file]).problems]
    assert (result.returncode, codes) == (
        (0, []) if encoding == "utf-8" else (1, ["config-encoding"])
    )


def test_nomad_and_doctor_agree_on_untidy_config(bare):
    """Directories in order, HCL and JSON, data_dir, comments, heredocs, quoted keys and CRLF."""
    agent, later = bare.agent, bare.directory / "later"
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
    block = f'{{"config": {settings}, "enabled": false}}'  # Nomad drops a key beside `config`
    (later / "1.json").write_text(f'{{"plugin": [{{"nvidia-gpu": [{block}]}}]}}')
    (later / "2.hcl").write_text('plugin "nvidia-gpu" {}')
    agent.arguments += [f"-config={later}"]

    bare.install("--config", agent.config_dir, "--config", later, config=False)
    assert (bare.directory / "data/plugins/nvidia-gpu").is_symlink()
    bare.serve()
    assert len(agent.device_groups()[0]["Instances"]) == 3
    report = bare.doctor(config=False)
    assert report.failures == []
    # There is no "restart-needed", so the files match the agent's report.
    warnings = ["stray-setting", "setting-lost", "holders-unknown", "raw-exec-unconfined"]
    assert report.codes("warn") == warnings
    assert report["stray-setting"]["place"] == {"file": str(later / "1.json"), "line": 1}


def test_nomad_and_doctor_refuse_an_unknown_setting(rig):
    rig.block.write_text(f'plugin "{PLUGIN}" {{\n config {{ replica = 2 }}\n}}')
    with pytest.raises(Error, match="Nomad exited"):
        rig.agent.start()
    finding = rig.doctor()["bad-setting"]
    assert (finding["message"], finding["place"]["line"]) == ('"replica" is not a setting', 2)
