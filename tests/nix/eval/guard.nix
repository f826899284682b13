{ pkgs }:

let
  inherit (pkgs) lib;
  inherit (import ./nixos.nix pkgs)
    driver
    evaluates
    node
    pluginConfig
    refuses
    warns
    ;

  gpuNode =
    module:
    node {
      imports = [
        driver
        module
      ];
    };

  docker = gpuNode { };
  upgraded = gpuNode {
    services.nomad.nvidia.package = docker.services.nomad.nvidia.package.overrideAttrs {
      name = "nomad-gpu-next";
    };
  };
  unguarded = gpuNode { services.nomad.nvidia.guard.enable = false; };
  noEngine = gpuNode { services.nomad.enableDocker = false; };
  podman = gpuNode {
    virtualisation.podman.enable = true;
    services.nomad = {
      enableDocker = false;
      nvidia.guard.privileged = "allow";
    };
  };
  podmanUnguarded = gpuNode {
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
    launcher.meta.priority < 0 && lib.hasInfix "exec ${(guardConfig docker).runtime} " launcher.text;
  "jobs may name no other" =
    lib.sort lib.lessThan docker.services.nomad.settings.plugin.docker.config.allow_runtimes
    == lib.attrNames (daemon docker).runtimes;
  "the guard knows the plugin's folder" =
    (guardConfig docker).state_dir == (pluginConfig docker).state_dir;
  "it hands over to NVIDIA's runtime" =
    lib.hasSuffix "/nvidia-container-runtime.cdi" (guardConfig docker).nvidia_runtime;
  "but not where there is no driver" = !(guardConfig (node { }) ? nvidia_runtime);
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
        config.systemd.services.${generator}.requiredBy == [ ]
        && config.systemd.services.${generator}.wantedBy == [ "multi-user.target" ]
      )
      [
        docker
        podman
        unguarded
      ];
  "with no driver, there is no such unit" = !((node { }).systemd.services ? ${generator});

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
    (pluginConfig noEngine).access == "toolkit" && !noEngine.hardware.nvidia-container-toolkit.enable;

  "refuses the guard without grants" = refuses "issues no grants" {
    services.nomad.nvidia.settings.access = "toolkit";
  };
  "refuses grants without the guard" = refuses "guard.enable = true" {
    services.nomad.nvidia = {
      settings.access = "guarded";
      guard.enable = false;
    };
  };
  "refuses a second default runtime" = refuses "docker.enableNvidia" {
    imports = [ driver ];
    virtualisation.docker.enableNvidia = true;
    hardware.graphics.enable32Bit = pkgs.stdenv.hostPlatform.isx86_64;
  };
  "warns of a way round" = warns "Remove runc" {
    services.nomad.settings.plugin.docker.config.allow_runtimes = [ "runc" ];
  };
}
