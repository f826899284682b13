# Combinations of options that cannot work, or will not do what they seem to.
{ config, lib, ... }:

let
  inherit (config.services) nomad;
  inherit (config.virtualisation) docker podman;
  cfg = nomad.nvidia;
  render = import ./render.nix;

  guarded = cfg.settings.access == "guarded";
  hasEngine = docker.enable || podman.enable;
  killsOverruns = cfg.settings.memory_gpu_ids != [ ] && cfg.settings.memory_overrun == "kill";
  allowedRuntimes = nomad.settings.plugin.docker.config.allow_runtimes or [ ];
  unguardedRuntimes = lib.subtractLists render.guard.allowRuntimes allowedRuntimes;
in
{
  config = lib.mkIf cfg.enable {
    assertions = lib.optionals nomad.enable [
      {
        assertion = nomad.dropPrivileges -> render.stateDirectories cfg.settings.state_dir != [ ];
        message = ''
          services.nomad.nvidia.settings.state_dir is "${cfg.settings.state_dir}", where the agent
          cannot write while services.nomad.dropPrivileges is on. Choose a plainly named folder
          below /var/lib, or set services.nomad.dropPrivileges = false.
        '';
      }
      {
        assertion = cfg.openFirewall -> render.port cfg.settings.metrics_address != null;
        message = ''
          services.nomad.nvidia.openFirewall has no port to open. Set
          services.nomad.nvidia.settings.metrics_address, for example to "0.0.0.0:9400".
        '';
      }
      {
        assertion = cfg.guard.enable -> guarded;
        message = ''
          services.nomad.nvidia.settings.access = "toolkit" issues no grants, so the guard would
          let no GPU into any task. Remove it, or set services.nomad.nvidia.guard.enable = false.
        '';
      }
      {
        assertion = (guarded && hasEngine) -> cfg.guard.enable;
        message = ''
          services.nomad.nvidia.settings.access = "guarded" gives containers no GPU without the
          guard. Remove it, or set services.nomad.nvidia.guard.enable = true.
        '';
      }
      {
        assertion = (cfg.guard.enable && docker.enable) -> !docker.enableNvidia;
        message = ''
          virtualisation.docker.enableNvidia and services.nomad.nvidia.guard.enable both set
          Docker's default runtime. Remove the first, which is deprecated and not needed for GPUs.
        '';
      }
    ];

    warnings =
      lib.optional (!nomad.enable) ''
        services.nomad.nvidia.enable does nothing without an agent. Set services.nomad.enable = true.
      ''
      ++ lib.optional (nomad.enable && !(nomad.settings.client.enabled or false)) ''
        services.nomad.nvidia.enable is set, but only a Nomad client runs device plugins. Set
        services.nomad.settings.client.enabled = true.
      ''
      ++ lib.optional (nomad.settings ? plugin.nvidia-gpu) ''
        Nomad ignores services.nomad.settings.plugin.nvidia-gpu, because the plugin's file is named
        ${render.label}. Move its `config` to services.nomad.nvidia.settings.
      ''
      ++ lib.optional (killsOverruns && nomad.dropPrivileges) ''
        services.nomad.dropPrivileges keeps the agent from signalling its tasks, so one that takes
        more GPU memory than it reserved is only reported. Set it to false, or accept that with
        services.nomad.nvidia.settings.memory_overrun = "warn".
      ''
      ++ lib.optional (!(cfg.package.nvidiaGpuSupport or true)) ''
        services.nomad.nvidia.package was built without NVIDIA support, and will report no GPUs.
        Leave the option unset, or use `.override { nvidiaGpuSupport = true; }`.
      ''
      ++ lib.optional (cfg.guard.enable && docker.enable && unguardedRuntimes != [ ]) ''
        services.nomad.settings.plugin.docker.config.allow_runtimes lets a job go round the GPU
        guard. Remove ${lib.concatStringsSep ", " unguardedRuntimes} from it.
      '';
  };
}
