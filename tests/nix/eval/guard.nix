{ pkgs }:

let
  inherit (pkgs) lib;
  inherit (import ./nixos.nix pkgs)
    driverless
    evaluates
    node
    pluginConfig
    refuses
    warns
    ;

  docker = node { };
  upgraded = node {
    services.nomad.nvidia.package = docker.services.nomad.nvidia.package.overrideAttrs {
      name = "nomad-gpu-next";
    };
  };
  unguarded = node { services.nomad.nvidia.guard.enable = false; };
  noEngine = node { services.nomad.enableDocker = false; };
  podman = node {
    virtualisation.podman.enable = true;
    services.nomad = {
      enableDocker = false;
      nvidia.guard.privileged = "allow";
    };
  };
  podmanUnguarded = node {
    virtualisation.podman.enable = true;
    services.nomad = {
      enableDocker = false;
      nvidia.guard.enable = false;
    };
  };

  stablePath = "/run/current-system/sw/bin/nomad-gpu-runtime";
  generator = "nvidia-container-toolkit-cdi-generator";
  engine = config: config.virtualisation.containers.containersConf.settings.engine;
  daemon = config: config.virtualisation.docker.daemon.settings;
  unit = name: config: config.systemd.units."${name}.service".text;
  same = name: unit name docker == unit name upgraded;
  guardConfig =
    config:
    builtins.fromJSON (
      builtins.unsafeDiscardStringContext config.environment.etc."nomad-gpu/runtime.json".text
    );
in
{
  "with Docker, access is guarded" = (pluginConfig docker).access == "guarded";
  "the guard is Docker's default runtime" =
    (daemon docker).runtimes.${(daemon docker).default-runtime}.path == stablePath;
  "and its runtime named nvidia" =
    (daemon docker).runtimes.nvidia == {
      path = stablePath;
      runtimeArgs = [ "--as-nvidia" ];
    };
  "that path is the launcher, for the guard's own runtime" =
    let
      launcher = lib.findFirst (p: p.name == "nomad-gpu-runtime") null docker.environment.systemPackages;
    in
    launcher.meta.priority < 0
    && lib.hasInfix "engine_runtime=${(guardConfig docker).runtime}\n" launcher.text;
  "jobs may name no other" =
    lib.sort lib.lessThan docker.services.nomad.settings.plugin.docker.config.allow_runtimes
    == lib.attrNames (daemon docker).runtimes;
  "the guard knows the plugin's directory" =
    (guardConfig docker).state_dir == (pluginConfig docker).state_dir;
  "it hands over to NVIDIA's runtime" =
    lib.hasSuffix "/nvidia-container-runtime.cdi" (guardConfig docker).nvidia_runtime;
  "but not where there is no driver" = !(guardConfig (driverless { }) ? nvidia_runtime);
  "the toolkit adds UUID names to the others" =
    let
      toolkit = docker.hardware.nvidia-container-toolkit;
    in
    toolkit.enable
    && toolkit.device-name-strategy == "index"
    && toolkit.extraArgs == [ "--device-name-strategy=uuid" ];

  "a new package changes nomad.service" = !same "nomad";
  "but not docker.service" = same "docker";
  "nor the CDI generator" = same generator;
  "which starts at boot, but takes no engine down with it" =
    lib.all
      (
        config:
        config.systemd.units."${generator}.service".requiredBy == [ ]
        && config.systemd.services.${generator}.wantedBy == [ "multi-user.target" ]
      )
      [
        docker
        podman
        unguarded
      ];
  "a user's own requiredBy stays" =
    (node {
      systemd.services.${generator}.requiredBy = [ "nomad.service" ];
    }).systemd.units."${generator}.service".requiredBy == [ "nomad.service" ];
  "a disabled plugin leaves the generator as it is" =
    let
      inherit ((node { services.nomad.nvidia.settings.enabled = false; }).systemd) services;
    in
    services.${generator}.serviceConfig.RuntimeDirectory == "cdi" && !(services ? nomad-gpu-cdi);
  "a user's own generator is run at a reload too" =
    lib.hasInfix "\nExecReload=/bin/own\n" (unit generator (node {
      systemd.services.${generator}.serviceConfig.ExecStart = lib.mkForce "/bin/own";
    }));
  "the timer and the watch on the plugin's inventory start at boot" =
    docker.systemd.timers.nomad-gpu-cdi.wantedBy == [ "timers.target" ]
    && docker.systemd.paths.nomad-gpu-cdi.wantedBy == [ "multi-user.target" ];
  "with no driver, there is no such unit" = !((driverless { }).systemd.services ? ${generator});

  "with Podman alone, it evaluates" = evaluates podman;
  "the guard is Podman's runtime" =
    (engine podman).runtimes.${(engine podman).runtime} == [ stablePath ]
    && (pluginConfig podman).access == "guarded";
  "Podman keeps crun" = lib.hasSuffix "/crun" (guardConfig podman).runtime;
  "and what only crun can do" =
    lib.elem (engine podman).runtime (engine podman).runtime_supports_nocgroup;
  "privileged is passed on only if set" =
    (guardConfig podman).privileged == "allow" && !(guardConfig docker ? privileged);

  "opted out, it evaluates" = evaluates unguarded;
  "opted out, Docker has NVIDIA's runtime for Nomad to ask for" =
    (pluginConfig unguarded).access == "toolkit"
    && lib.hasSuffix "/nvidia-container-runtime.cdi" (daemon unguarded).runtimes.nvidia.path;
  "opted out, containers made under the guard find their runtime" =
    (daemon unguarded).runtimes.${(daemon docker).default-runtime}.path == (guardConfig docker).runtime
    && (engine podmanUnguarded).runtimes.${(engine podman).runtime} == [ (guardConfig podman).runtime ];
  "opted out, nothing else of the guard is left" =
    !(daemon unguarded ? default-runtime)
    && !(unguarded.services.nomad.settings.plugin ? docker)
    && !(unguarded.environment.etc ? "nomad-gpu/runtime.json");
  "with no engine, there is neither guard nor toolkit" =
    (pluginConfig noEngine).access == "auto" && !noEngine.hardware.nvidia-container-toolkit.enable;

  "refuses the guard without grants" = refuses "issues no grants" {
    services.nomad.nvidia.settings.access = "toolkit";
  };
  "takes the guard with the plugin's own default" = evaluates (node {
    services.nomad.nvidia.settings.access = "auto";
  });
  "refuses grants without the guard" = refuses "guard.enable = true" {
    services.nomad.nvidia = {
      settings.access = "guarded";
      guard.enable = false;
    };
  };
  "refuses a second default runtime" = refuses "docker.enableNvidia" {
    virtualisation.docker.enableNvidia = true;
    hardware.graphics.enable32Bit = pkgs.stdenv.hostPlatform.isx86_64;
  };
  "refuses a forced default runtime" = refuses "displaces the GPU guard" {
    virtualisation.docker.daemon.settings.default-runtime = lib.mkForce "runc";
  };
  "refuses a forced runtime named nvidia" = refuses "displaces the GPU guard" {
    virtualisation.docker.daemon.settings.runtimes.nvidia.path = lib.mkForce "/bin/other";
  };
  "refuses the same in a flag" = refuses "extraOptions" {
    virtualisation.docker.extraOptions = "--default-runtime=runc";
  };
  "and for Podman" = refuses "displaces the GPU guard" {
    virtualisation = {
      podman.enable = true;
      containers.containersConf.settings.engine.runtime = lib.mkForce "crun";
    };
  };
  "warns of a way round" = warns "Remove runc" {
    services.nomad.settings.plugin.docker.config.allow_runtimes = [ "runc" ];
  };
}
