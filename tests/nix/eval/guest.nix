# The Debian guest is worth something only while its files are those of the NixOS tests' machines.
{ pkgs }:

let
  inherit (pkgs) lib;

  generatorName = "nvidia-container-toolkit-cdi-generator";
  asLists = lib.mapAttrs (_: value: map toString (lib.toList value));
  unordered = section: lib.mapAttrs (_: lib.sort lib.lessThan) (asLists section);

  claims =
    name: node:
    let
      real = (pkgs.testers.runNixOSTest (import ../../vm/nixos/harness.nix name)).nodes.machine;
      inherit (real.systemd) paths services timers;

      guest = import ../../vm/debian/node.nix {
        inherit name;
        commands = {
          cdi = lib.removeSuffix " keep" services.nomad-gpu-cdi.serviceConfig.ExecStart;
          generate = services.${generatorName}.serviceConfig.ExecStart;
          udevadm = lib.getExe' pkgs.systemd "udevadm";
        };
      };

      service = removeAttrs services.nomad.serviceConfig [
        "ExecReload"
        "ExecStart"
      ];
      cdiUnits = {
        "${generatorName}.service".Service = services.${generatorName}.serviceConfig;
        "nomad-gpu-cdi.service" = {
          Unit = removeAttrs services.nomad-gpu-cdi.unitConfig [ "Description" ];
          Service = services.nomad-gpu-cdi.serviceConfig;
        };
        "nomad-gpu-cdi.timer".Timer = timers.nomad-gpu-cdi.timerConfig;
        "nomad-gpu-cdi.path".Path = paths.nomad-gpu-cdi.pathConfig;
      };
      sections = lib.mapAttrs (_: lib.mapAttrs (_: asLists));
    in
    {
      "${name}: the agent's JSON" = guest.agent == real.services.nomad.settings;
      "${name}: the agent's unit" = unordered guest.service == unordered service;
      "${name}: the toolkit is on only with a driver" =
        real.hardware.nvidia-container-toolkit.enable == node.driver;
    }
    // lib.optionalAttrs node.driver {
      "${name}: the CDI units" = sections guest.driver.units == sections cdiUnits;
      "${name}: nothing is warned of" = real.warnings == [ ];
    };
in
lib.concatMapAttrs claims (import ../../vm/nodes.nix)
