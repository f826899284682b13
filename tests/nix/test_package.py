"""The steps of nix/package.nix, done with pip: the same files, versions and tests.

Evaluation cannot see a file missing from `src`, a version range that shuts nixpkgs out, or a test
that needs a network or the developer's home directory. This can.
"""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from nomad_gpu.sim.sandbox import Sandbox
from tests.nix import project, tools
from tests.support.marks import extended

pytestmark = pytest.mark.timeout(900)

VERSIONS = project.ROOT / "ci/nixpkgs-versions.txt"
PACKAGE = (project.ROOT / "nix/package.nix").read_text()

# The model test is long, and uses no library whose version could matter.
_UNIT_TESTS = ["tests/unit", "--ignore=tests/unit/pool/test_model.py"]
# They cross gRPC, protobuf, msgpack and nvidia-ml-py, which the unit tests hardly touch.
_PLUGIN_TESTS = ["tests/plugin/test_protocol.py"]


def test_package_has_the_projects_dependencies():
    expression = re.search(r"\n  dependencies =(.*?\n)\n", PACKAGE, re.DOTALL)[1]
    pinned = {line.partition("==")[0] for line in VERSIONS.read_text().splitlines()}
    assert set(re.findall(r"[\w-]+", expression)) & pinned == project.DEPENDENCIES


def test_flag_off_removes_every_driver_path():
    patched = set(re.findall(r"plugin/\S+\.py", PACKAGE.partition("postPatch")[2]))
    naming = {
        str(file.relative_to(project.ROOT))
        for file in project.files("plugin")
        if b"/run/opengl-driver" in file.read_bytes()
    }
    assert naming == patched


@pytest.mark.parametrize("unit_tests", [["tests/unit/test_settings.py"], extended(_UNIT_TESTS)])
def test_tests_pass_with_the_packages_sources_and_nixpkgs_versions(new_directory, unit_tests):
    source, venv, home = new_directory(), new_directory(), new_directory()
    for path in map(
        Path, tools.evaluate("with import ./nix/sources.nix; map toString (product ++ tests)")
    ):
        assert path.exists(), f"nix/sources.nix lists {path}"
        _copy(path, source)

    python = venv / "bin/python"
    tools.run(sys.executable, "-m", "venv", "--without-pip", venv)
    pip = (sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile")
    tools.run(*pip, "--requirement", VERSIONS)
    # With no index, a range that excludes one of those versions is an error.
    tools.run(*pip, "--no-index", "--no-build-isolation", "--constraint", VERSIONS, source)
    (package,) = venv.glob("lib/*/site-packages/nomad_gpu")
    tools.run(python, "-m", "nomad_gpu.sim.library", package / "sim/libnvidia-ml.so.1")

    environment = {"PATH": f"{venv}/bin:{os.defpath}", "HOME": str(home), "CI": "true"}
    with Sandbox(network=True) as offline:
        offline.run(tools.run, python, "-m", "pytest", *unit_tests, cwd=source, env=environment)
    _copy(project.ROOT / "tests/plugin", source)
    tools.run(python, "-m", "pytest", *_PLUGIN_TESTS, cwd=source, env=environment)


def _copy(path, root):
    for file in project.files(str(path)):
        target = root / file.relative_to(project.ROOT)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, target)
