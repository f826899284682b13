import json


def test_doctor_passes(host, node):
    node.wait_for_gpus()
    options = node.options
    command = "nomad-gpu doctor --json --state-dir %s --timeout %s"
    result = host.run(command, options.state_dir, str(options.patience))
    findings = json.loads(result.stdout)["findings"]
    failures = {finding["code"]: finding for finding in findings if finding["level"] == "fail"}
    assert result.rc == bool(failures)
    if not options.toolkit:
        failures.pop("toolkit-missing", None)
    assert not failures
    assert all(finding["code"] != "no-kernel-log" for finding in findings)
