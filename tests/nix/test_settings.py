"""The parts of the NixOS module that need no nixpkgs, against the plugin and a real Nomad."""

import json
import re
import subprocess
import sys
import tomllib

import msgspec
import pytest

from nomad_gpu import settings
from nomad_gpu.errors import Error
from nomad_gpu.sim.agent_config import environment
from tests.nix import project, tools
from tests.support import jobs

# In place of lib.types: each type is its name in HCL, and the values at its edges.
_OPTIONS = """
import ./nixos-module/settings.nix {
  bool.hcl = "bool";
  str.hcl = "string";
  enum = choices: { hcl = "string"; inherit choices; };
  ints.between = least: most: { hcl = "number"; range = [ least most ]; };
  nullOr = type: type;
  listOf = item: item // { hcl = "list(${item.hcl})"; };
}
"""


@pytest.fixture(scope="module")
def options():
    return tools.evaluate(_OPTIONS)


def render(function, argument):
    return tools.evaluate(f"(import ./nixos-module/render.nix).{function} argument", argument)


def refusal(key, value):
    is_list = settings.DECLARATIONS[key].type.startswith("list")
    try:
        settings.parse({key: [value] if is_list else value})
    except Error as error:
        return str(error)
    return None


def test_options_are_the_plugins_settings(options):
    assert {key: (option["type"]["hcl"], option["default"]) for key, option in options.items()} == {
        key: (declared.type, declared.default) for key, declared in settings.DECLARATIONS.items()
    }


def test_options_allow_what_the_plugin_allows(options):
    for key, option in options.items():
        if choices := option["type"].get("choices"):
            assert f"not one of {', '.join(map(json.dumps, choices))};" in refusal(key, "?")
        if edges := option["type"].get("range"):
            least, most = edges
            refused = [bool(refusal(key, value)) for value in (least - 1, least, most, most + 1)]
            assert refused == [True, False, False, True], key


def test_options_are_documented(options):
    manual = (project.ROOT / "docs/reference.md").read_text()
    for key, option in options.items():
        assert option["description"].strip().endswith(".")
        assert f"`{key}`" in manual


@pytest.mark.parametrize(
    ("address", "port"),
    [("0.0.0.0:9400", 9400), ("[::]:80", 80), (":09400", 9400), ("", None), ("9400", None)],
)
def test_port(address, port):
    assert render("port", address) == port


@pytest.mark.parametrize(
    ("directory", "names"),
    [("/var/lib/nomad-gpu", ["nomad-gpu"]), ("/var/lib/a/b", ["a/b"]), ("/var/lib/", [])]
    + [(other, []) for other in ("/srv/gpu", "/var/library", "/var/lib/../x", "/var/lib/a b")],
)
def test_state_directories(directory, names):
    assert render("stateDirectories", directory) == names


def test_engines_get_the_lines_that_the_guard_is_tested_with():
    guard = tools.evaluate(
        "{ inherit ((import ./nixos-module/render.nix).guard) path docker podman allowRuntimes; }"
    )

    def example(name):
        text = (project.ROOT / "plugin/nomad_gpu/install/templates" / name).read_text()
        return re.sub(r"/[\w/]+/nomad-gpu-runtime", guard["path"], text)

    assert guard["docker"] == json.loads(example("daemon.json"))
    assert guard["podman"] == tomllib.loads(example("containers.conf"))
    assert f"allow_runtimes = {json.dumps(guard['allowRuntimes'])}" in example("agent.hcl")


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("--as-nvidia --root /r create id", "guard --as-nvidia --root /r create id"),
        ("--as-nvidia --root /r delete id", "runtime --root /r delete id"),
        ("start id", "runtime start id"),
    ],
)
def test_the_launcher_starts_the_guard_only_for_a_new_container(tmp_path, call, expected):
    for name in ("guard", "runtime"):
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@"\n')
        (tmp_path / name).chmod(0o755)
    launcher = "(import ./nixos-module/render.nix).guard.launcher"
    script = tools.evaluate(f'{launcher} "{tmp_path}/guard" "{tmp_path}/runtime"')
    output = subprocess.check_output(["bash", "-c", script, "launcher", *call.split()], text=True)
    assert output.strip() == expected


def test_build_time_check_names_the_option_and_the_mistake(tmp_path):
    (tmp_path / "msgspec").symlink_to(*msgspec.__path__)

    def check(config):
        # As in the build, it gets the plugin's code, and only one of its dependencies.
        return subprocess.run(
            [sys.executable, "-S", project.ROOT / "nixos-module/check_settings.py"],
            env={"PYTHONPATH": f"{project.ROOT}/plugin:{tmp_path}"},
            input=json.dumps(render("pluginConfig", config)),
            capture_output=True,
            text=True,
            check=False,
        )

    assert check({"fingerprint_period": "60s", "fatal_reasons": ["xid"]}).returncode == 0
    failure = check({"fingerprint_period": "60"})
    assert failure.returncode == 1
    assert failure.stderr.startswith('services.nomad.nvidia.settings: fingerprint_period = "60"')


@pytest.mark.parametrize("values", ["default", "example"])
def test_nomad_accepts_the_rendered_settings(new_agent, options, values):
    agent = new_agent("rtx2080")
    state_dir = agent.folder / "${not} %{a} template"
    config = {key: option.get(values, option["default"]) for key, option in options.items()}
    config |= {"state_dir": str(state_dir), "nvml_library": "", "shared_gpu_ids": []}
    config |= {"memory_gpu_ids": [], "memory_on_demand": False}
    config["metrics_address"] = ""  # without root, the port would be the host's
    block = {
        tools.evaluate("(import ./nixos-module/render.nix).label"): {
            "config": render("pluginConfig", config)
        }
    }
    agent.add_plugin(syntax="json")
    (agent.config_dir / "gpu.json").write_text(json.dumps({"plugin": block}))
    agent.start()
    (group,) = agent.wait_for(agent.device_groups, "GPUs")
    assert group["Type"] == config["shared_type"]
    assert list(jobs.health(agent).values()) == [None] * config["replicas"]
    assert (state_dir / "control.sock").is_socket()


def with_ours(theirs, **plugins):
    ours = {"plugins": plugins, "client": {"alloc_mounts_dir": "/tmp/mounts"}}
    function = "(import ./nixos-module/render.nix).agentSettings argument.ours argument.theirs"
    return tools.evaluate(function, {"ours": ours, "theirs": theirs})


VOLUMES = {"volumes": {"enabled": True}}


@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize(
    "theirs",
    [
        {"client": {"node_class": "own"}, "plugin": {"docker": {"config": VOLUMES}}},
        {"client": [{"node_class": "own"}], "plugin": [{"docker": [{"config": [VOLUMES]}]}]},
        {
            "client": {"node_class": "own"},
            "plugin": [
                {"docker": {"config": VOLUMES}},
                {"docker": {"config": {"gc": {"image": False}}}},
            ],
        },
    ],
    ids=["objects", "lists", "twice"],
)
def test_the_users_settings_are_kept_in_whichever_json_shape(new_agent, theirs, guarded):
    agent = new_agent("rtx2080")
    agent.add_plugin(syntax="json")
    plugins = {"nomad-device-nvidia": {"state_dir": str(agent.state_dir), "replicas": 2}}
    plugins |= {"docker": {"allow_runtimes": ["nomad-gpu"]}} if guarded else {}
    (agent.config_dir / "gpu.json").write_text(json.dumps(with_ours(theirs, **plugins)))
    agent.start()
    assert len(agent.wait_for(lambda: jobs.health(agent), "GPUs")) == 2
    reported = agent.api("agent/self")["config"]
    (docker,) = (plugin["Config"] for plugin in reported["Plugins"] if plugin["Name"] == "docker")
    assert (docker["volumes"], "allow_runtimes" in docker) == ([{"enabled": True}], guarded)
    assert (reported["Client"]["NodeClass"], reported["Client"]["AllocMountsDir"]) == (
        "own",
        "/tmp/mounts",
    )


@pytest.mark.parametrize(
    ("theirs", "valid"),
    [
        ({}, True),  # its mode and data_dir are in another file
        ({"server": {"enabled": True, "encrypt": "@from a secret@"}}, True),
        ({"tls": {"http": True, "ca_file": "/run/secrets/ca.pem"}}, True),
        ({"bind_addr": '{{ GetInterfaceIP "wg0" }}'}, True),
        ({"client": {"enabeld": True}}, False),
        ({"datacenter": "a*"}, False),
    ],
)
def test_the_build_fails_only_an_agent_that_could_not_start(nomad, tmp_path, theirs, valid):
    stand_in = tools.evaluate("(import ./nixos-module/render.nix).runTimeStandIn")
    files = {
        tmp_path / "nomad.json": with_ours(theirs, gpu={"replicas": 1}),
        tmp_path / "last.json": stand_in,
    }
    for path, content in files.items():
        path.write_text(json.dumps(content))
    done = subprocess.run(
        [nomad, "config", "validate", *files], env=environment(tmp_path), check=False
    )
    assert (done.returncode == 0) == valid


@pytest.mark.parametrize(
    ("loaded", "action", "allowed"),
    [
        ("580.95.05", "switch", True),
        (None, "switch", True),
        ("580.95.050", "switch", False),
        ("570.86.15", "test", False),
        ("570.86.15", "boot", True),
    ],
)
def test_a_switch_to_another_driver_is_stopped(simulate, sandbox_for, loaded, action, allowed):
    machine = simulate("rtx2080")
    with machine.edit() as spec:
        spec.driver_version = loaded
    command = ["bash", "-euc", render("driverCheck", "580.95.05"), "check", "/new/system", action]
    done = sandbox_for(machine, files=True).run(
        subprocess.run, command, capture_output=True, text=True
    )
    assert (done.returncode == 0, "nixos-rebuild boot" in done.stdout) == (allowed, not allowed)
