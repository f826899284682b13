# The NixOS test that runs tests/host on one of ../nodes.nix, with simulated GPUs.
name:
{ lib, ... }:

let
  common = import ../common.nix;
  node = (import ../nodes.nix).${name};

  suite = lib.fileset.toSource {
    root = ../../..;
    fileset = ../../host;
  };
in
{
  name = "nomad-gpu-${name}";

  testScript = lib.readFile ./script.py;

  nodes.machine =
    { config, pkgs, ... }:
    let
      python = pkgs.python3.withPackages (ps: [
        ps.pytest
        ps.pytest-testinfra
      ]);
      image = pkgs.dockerTools.buildImage {
        name = "busybox";
        tag = "local";
        copyToRoot = [ pkgs.busybox ];
      };
    in
    {
      imports = [ ../../../nixos-module ] ++ lib.optional node.driver ./simulated-driver.nix;

      virtualisation = {
        cores = 2;
        memorySize = 2048;
        diskSize = 4096;
        docker.daemon.settings = common.docker;
      };

      services.nomad = {
        enable = true;
        enableDocker = node.docker;
        dropPrivileges = lib.mkIf (node ? dropPrivileges) node.dropPrivileges;
        settings = common.agent node;
        nvidia = {
          enable = true;
          package = lib.mkIf (!node.nvidiaGpuSupport) (pkgs.callPackage ../../.. { });
          inherit (node) settings;
        };
      };

      boot.blacklistedKernelModules = [ "vhost_net" ];

      systemd.services.simulated-gpu = {
        requiredBy = [ "nomad.service" ];
        before = [ "nomad.service" ];
        path = [
          pkgs.kmod
          pkgs.util-linux
          config.services.nomad.nvidia.package
        ];
        script = lib.readFile ../simulate-gpu;
        scriptArgs = node.profile;
        serviceConfig = {
          Type = "oneshot";
          RemainAfterExit = true;
        };
      };

      environment.systemPackages = [
        (pkgs.writeShellScriptBin "host-suite" ''
          set -e
          ${lib.optionalString node.docker "docker load --input ${image}"}
          exec ${python.interpreter} -m pytest -v ${suite}/tests/host --destructive \
            --kernel-modules=vhost_net --image=busybox:local --patience=300 \
            ${lib.escapeShellArgs node.suite}
        '')
      ];
    };
}
