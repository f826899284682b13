# The files of a node in ../nodes.nix, for the Debian guest, made without nixpkgs. The module's share
# comes from its own functions and NixOS's is written out; tests/nix/eval/guest.nix compares the sum
# with the NixOS test's machine.
{
  name,
  changes ? { },
  commands,
}:

let
  render = import ../../../nixos-module/render.nix;
  common = import ../common.nix;
  when = condition: values: if condition then values else { };

  node = (import ../nodes.nix).${name} // changes;
  dropPrivileges = node.dropPrivileges or true;
  agent = common.agent node;

  defaults = builtins.mapAttrs (_: option: option.default) (
    import ../../../nixos-module/settings.nix null
  );
  plugin = defaults // when node.docker { access = "guarded"; } // node.settings;

  generator = render.cdi.generator commands.cdi commands.generate;
in
{
  inherit node;

  agent = agent // {
    data_dir = "/var/lib/nomad";
    client = agent.client // when dropPrivileges render.unprivilegedClient;
    plugin = agent.plugin // {
      ${render.label}.config = render.pluginConfig plugin;
      docker.config =
        agent.plugin.docker.config // when node.docker { allow_runtimes = render.guard.allowRuntimes; };
    };
  };

  # All but the commands, which name store paths.
  service = {
    DynamicUser = dropPrivileges;
    KillMode = "process";
    KillSignal = "SIGINT";
    LimitNOFILE = 65536;
    LimitNPROC = "infinity";
    LoadCredential = [ ];
    OOMScoreAdjust = -1000;
    Restart = "on-failure";
    RestartSec = 2;
    StateDirectory = [ "nomad" ] ++ render.stateDirectories plugin.state_dir;
    TasksMax = "infinity";
  }
  // when (dropPrivileges && !node.rawExec) { AmbientCapabilities = render.kernelLogRights; }
  // when node.docker { SupplementaryGroups = "docker"; };

  docker = common.docker // render.guard.docker;

  guard = render.guard.config {
    inherit (plugin) state_dir;
    nvidia_runtime = if node.driver then commands.nvidiaRuntime else null;
  };

  # What a configured driver adds.
  driver = {
    inherit (common.driver) version;
    udevRule = common.driver.udevRule "/usr/bin/systemctl";
    units = {
      "nvidia-container-toolkit-cdi-generator.service".Service = generator // {
        Type = "oneshot";
        RemainAfterExit = true;
        ExecStartPre = [ "-${commands.udevadm} settle --timeout=180" ] ++ generator.ExecStartPre;
        ExecStart = commands.generate;
      };
      "nomad-gpu-cdi.service" = {
        Unit = render.cdi.unit;
        Service = render.cdi.service commands.cdi;
      };
      "nomad-gpu-cdi.timer".Timer = render.cdi.timer;
      "nomad-gpu-cdi.path".Path = render.cdi.path plugin.state_dir;
    };
  };
}
