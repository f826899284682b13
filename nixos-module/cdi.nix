# Sees that there is a CDI file, from which NVIDIA's runtime takes a container's GPUs and libraries.
{
  config,
  lib,
  pkgs,
  ...
}:

let
  inherit (config.services) nomad;
  inherit (config.virtualisation) docker podman;
  inherit (import ./render.nix) cdi;
  cfg = nomad.nvidia;
  toolkit = config.hardware.nvidia-container-toolkit;

  generatorName = "nvidia-container-toolkit-cdi-generator";
  generator = config.systemd.services.${generatorName};
  generate = toString generator.serviceConfig.ExecStart;

  # nixpkgs names each engine once, so a second mention is the user's.
  usersOwnRequiredBy = lib.unique (
    lib.filter (
      unit:
      lib.count (name: name == unit) generator.requiredBy
      > lib.count (name: name == unit) (
        lib.optional docker.enable "docker.service" ++ lib.optional podman.enable "podman.service"
      )
    ) generator.requiredBy
  );

  flags = [
    "--state-dir=${cfg.settings.state_dir}"
    "--generator=${generate}"
  ]
  ++ lib.optional (import ./has-driver.nix config) "--needs-module";
  program = pkgs.writeShellScript "nomad-gpu-cdi" ''
    exec ${pkgs.python3.interpreter} -IS ${./cdi.py} ${lib.escapeShellArgs flags} "$@"
  '';
  added = cdi.generator program generate;
in
{
  config = lib.mkIf (cfg.enable && nomad.enable && toolkit.enable) {
    systemd = lib.mkMerge [
      # nixpkgs has the engines require this unit. Then every container ends when it restarts, as it
      # does for a new or reloaded driver, and the engine may stay down when it fails.
      { units."${generatorName}.service".requiredBy = lib.mkForce usersOwnRequiredBy; }

      (lib.mkIf cfg.settings.enabled {
        services.${generatorName}.serviceConfig = added // {
          RuntimeDirectory = lib.mkForce added.RuntimeDirectory;
          ExecStartPre = lib.mkAfter added.ExecStartPre;
          # A user's own step may expect the file in /run/cdi.
          ExecStartPost = lib.mkBefore added.ExecStartPost;
          TimeoutStartSec = lib.mkDefault added.TimeoutStartSec;
        };

        services.nomad-gpu-cdi = {
          inherit (generator) enable;
          description = "Keep the CDI file in step with Nomad's GPUs";
          unitConfig = cdi.unit;
          serviceConfig = cdi.service program;
        };
        timers.nomad-gpu-cdi = {
          inherit (generator) enable;
          wantedBy = [ "timers.target" ];
          timerConfig = cdi.timer;
        };
        paths.nomad-gpu-cdi = {
          inherit (generator) enable;
          wantedBy = [ "multi-user.target" ];
          pathConfig = cdi.path cfg.settings.state_dir;
        };
      })
    ];
  };
}
