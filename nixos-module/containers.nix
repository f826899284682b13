# Gets GPUs into Docker's and Podman's containers: through the guard, or NVIDIA's runtime alone.
{
  config,
  lib,
  pkgs,
  ...
}:

let
  inherit (config.services) nomad;
  inherit (config.virtualisation) docker podman;
  inherit (render) guard;
  render = import ./render.nix;
  cfg = nomad.nvidia;
  toolkit = config.hardware.nvidia-container-toolkit;
  hasDriver = import ./has-driver.nix config;

  # This form of NVIDIA's runtime takes its mounts from the CDI file that NixOS generates.
  nvidiaRuntime = "${lib.getOutput "tools" toolkit.package}/bin/nvidia-container-runtime.cdi";

  # Each engine's own default, as far as one runtime can serve both.
  runtime = if docker.enable then lib.getExe' pkgs.runc "runc" else lib.getExe' pkgs.crun "crun";

  launcher = pkgs.writeShellScriptBin "nomad-gpu-runtime" (
    guard.launcher (lib.getExe' cfg.package "nomad-gpu-runtime") runtime
  );

  toml = pkgs.formats.toml { };
in
{
  config = lib.mkIf (cfg.enable && nomad.enable) (
    lib.mkMerge [
      (lib.mkIf (docker.enable || podman.enable) {
        hardware.nvidia-container-toolkit = {
          enable = lib.mkIf hasDriver (lib.mkDefault true);
          # Reservations name GPUs by UUID. The flag adds to the names that are already in use.
          extraArgs = lib.mkIf (toolkit.device-name-strategy != "uuid") [
            "--device-name-strategy=uuid"
          ];
        };
      })

      (lib.mkIf cfg.guard.enable {
        services.nomad.nvidia.settings.access = lib.mkDefault "guarded";

        virtualisation = {
          docker.daemon.settings = lib.mkIf docker.enable guard.docker;
          containers.containersConf.settings = lib.mkIf podman.enable (
            lib.mkMerge [
              guard.podman
              # Podman tells by a runtime's name whether it can do `--cgroups=disabled`.
              (lib.mkIf (!docker.enable) {
                engine.runtime_supports_nocgroup = [
                  "crun"
                  "krun"
                  guard.name
                ];
              })
            ]
          );
        };

        # It takes the place of the package's own command of that name.
        environment.systemPackages = [ (lib.hiPrio launcher) ];

        environment.etc = {
          "nomad-gpu/runtime.json".text = builtins.toJSON (
            guard.config {
              inherit runtime;
              inherit (cfg.settings) state_dir;
              inherit (cfg.guard) privileged;
              nvidia_runtime = if toolkit.enable then nvidiaRuntime else null;
            }
          );

          # NVIDIA's runtime must create a container with the runtime that will start it.
          "nvidia-container-runtime/config.toml" = lib.mkIf toolkit.enable {
            source = lib.mkDefault (
              toml.generate "nvidia-container-runtime.toml" {
                nvidia-container-runtime.runtimes = [ runtime ];
              }
            );
          };
        };
      })

      # The operator has chosen to do without isolation, which `nomad-gpu doctor` then accepts.
      (lib.mkIf (!cfg.guard.enable && (docker.enable || podman.enable)) {
        services.nomad.nvidia.settings.access = lib.mkDefault "toolkit";
      })

      # A container keeps its runtime's name, so those made under the guard need it to start again.
      (lib.mkIf (!cfg.guard.enable) {
        virtualisation = {
          docker.daemon.settings = lib.mkIf docker.enable { runtimes.${guard.name}.path = runtime; };
          containers.containersConf.settings = lib.mkIf podman.enable {
            engine.runtimes.${guard.name} = [ runtime ];
          };
        };
      })

      # Nomad asks Docker for a runtime named `nvidia`, which NixOS does not register.
      (lib.mkIf (!cfg.guard.enable && docker.enable && toolkit.enable) {
        virtualisation.docker.daemon.settings.runtimes.nvidia.path = lib.mkDefault nvidiaRuntime;
      })
    ]
  );
}
