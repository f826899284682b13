# Combinations of options that cannot work, or will not do what they seem to.
{
  config,
  lib,
  options,
  ...
}:

let
  inherit (config.services) nomad;
  inherit (config.virtualisation) docker podman;
  cfg = nomad.nvidia;
  render = import ./render.nix;

  guarded = cfg.settings.access == "guarded";
  hasEngine = docker.enable || podman.enable;
  byTheGib = cfg.settings.memory_gpu_ids != [ ] || cfg.settings.memory_on_demand;
  killsOverruns = byTheGib && cfg.settings.memory_overrun == "kill";
  # nixpkgs turns it on by default. Which way it goes matters too much here to leave it at that.
  privilegesChosen = options.services.nomad.dropPrivileges.highestPrio < (lib.mkOptionDefault null).priority;
  needsRoot = render.hasRawExec nomad.settings || killsOverruns;
  allowedRuntimes = (render.configOf "docker" nomad.settings).allow_runtimes or [ ];
  unguardedRuntimes = lib.subtractLists render.guard.allowRuntimes allowedRuntimes;

  hasDriver = import ./has-driver.nix config;
  toolkit = config.hardware.nvidia-container-toolkit;
  serving = nomad.enable && cfg.settings.enabled;
  # Its driver is not NixOS's, as on WSL.
  foreignDriver = cfg.settings.nvml_library != "" || toolkit.suppressNvidiaDriverAssertion;
  modeMayBeElsewhere = nomad.extraSettingsPaths != [ ] || nomad.credentials != { };

  written = render.configOf render.label nomad.settings;
  overridden = lib.filter (key: written.${key} != (render.pluginConfig cfg.settings).${key}) [
    "access"
    "state_dir"
  ];

  daemon = docker.daemon.settings;
  isGuard = name: daemon.runtimes.${name}.path or null == render.guard.path;
  engine = config.virtualisation.containers.containersConf.settings.engine or { };
in
{
  config = lib.mkIf cfg.enable {
    assertions = lib.optionals nomad.enable [
      {
        assertion = (serving && needsRoot) -> privilegesChosen;
        message = ''
          This node has raw_exec or offers GPU memory by the GiB, so choose whether its agent is root:
          - services.nomad.dropPrivileges = false makes it root. A raw_exec task then opens only the
            GPUs that it reserved, and a task that takes more GPU memory than it reserved is killed.
            raw_exec tasks run as root too, unless they name a user.
          - services.nomad.dropPrivileges = true leaves it a dynamic user. A raw_exec task can then
            open every GPU, and too much memory is only reported. With raw_exec, the Xids in the
            kernel's log go unread unless services.nomad.nvidia.readKernelLog is set.
        '';
      }
      {
        assertion = nomad.dropPrivileges -> render.stateDirectories cfg.settings.state_dir != [ ];
        message = ''
          services.nomad.nvidia.settings.state_dir is "${cfg.settings.state_dir}", where the agent
          cannot write while services.nomad.dropPrivileges is on. Choose a plainly named directory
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
        assertion = cfg.guard.enable -> cfg.settings.access != "toolkit";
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
      {
        assertion =
          (cfg.guard.enable && docker.enable && !docker.enableNvidia)
          -> lib.all isGuard (render.guard.allowRuntimes ++ [ daemon.default-runtime or "" ]);
        message = ''
          virtualisation.docker.daemon.settings displaces the GPU guard. Leave default-runtime,
          runtimes.nvidia and runtimes.nomad-gpu to the module, or set
          services.nomad.nvidia.guard.enable = false.
        '';
      }
      {
        assertion =
          (cfg.guard.enable && docker.enable)
          -> !lib.any (flag: lib.hasInfix flag docker.extraOptions) [
            "--default-runtime"
            "--add-runtime"
          ];
        message = ''
          virtualisation.docker.extraOptions names a runtime, and Docker does not start if its
          daemon.json does too. Move it to virtualisation.docker.daemon.settings.runtimes.
        '';
      }
      {
        assertion =
          (cfg.guard.enable && podman.enable)
          -> engine.runtimes.${engine.runtime or ""} or [ ] == [ render.guard.path ];
        message = ''
          virtualisation.containers.containersConf.settings.engine displaces the GPU guard. Leave
          its runtime to the module, or set services.nomad.nvidia.guard.enable = false.
        '';
      }
      {
        assertion = overridden == [ ];
        message = ''
          services.nomad.settings.plugin.${render.label} sets ${toString overridden}, which the
          module needs to know. Move that to services.nomad.nvidia.settings.
        '';
      }
    ];

    warnings =
      lib.optional (!nomad.enable) ''
        services.nomad.nvidia.enable does nothing without an agent. Set services.nomad.enable = true.
      ''
      ++ lib.optional (nomad.enable && !modeMayBeElsewhere && !((render.block (nomad.settings.client or { })).enabled or false)) ''
        services.nomad.nvidia.enable is set, but only a Nomad client runs device plugins. Set
        services.nomad.settings.client.enabled = true.
      ''
      ++ lib.optional (nomad.settings ? plugin.nvidia-gpu) ''
        Nomad ignores services.nomad.settings.plugin.nvidia-gpu, because the plugin's file is named
        ${render.label}. Move its `config` to services.nomad.nvidia.settings.
      ''
      ++ lib.optional (serving && !hasDriver && !foreignDriver) ''
        No NVIDIA driver is configured, so Nomad will have no GPU. Add "nvidia" to
        services.xserver.videoDrivers, which starts no X server, or on an NVSwitch machine set
        hardware.nvidia.datacenter.enable = true.
      ''
      ++ lib.optional (serving && hasDriver && hasEngine && !toolkit.enable) ''
        hardware.nvidia-container-toolkit.enable is off, so containers get no libcuda. Leave it
        unset.
      ''
      ++ lib.optional (serving && hasDriver && !config.hardware.graphics.enable) ''
        hardware.graphics.enable is off, so there is no /run/opengl-driver, where the plugin and
        tasks find the driver's libraries. Leave it unset; it starts no display.
      ''
      ++ lib.optional (killsOverruns && nomad.dropPrivileges && privilegesChosen) ''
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
