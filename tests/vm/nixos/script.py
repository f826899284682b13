# The script of every NixOS test. The test driver provides `machine`.
# ruff: noqa: F821

machine.wait_for_unit("multi-user.target")
machine.wait_for_unit("nomad.service")

status, report = machine.execute("host-suite 2>&1", timeout=1800)
print(report)
assert status == 0, "tests/host failed; its report is above"
