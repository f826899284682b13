{ lib, ... }:

{
  name = "nomad-gpu-root";
  imports = [ ./harness.nix ];

  nodes.machine.services.nomad = {
    dropPrivileges = false;
    # So that the plugin looks for the driver, as it does by default.
    nvidia.settings.nvml_library = lib.mkForce "";
  };

  suiteOptions = [ "--drivers=raw_exec" ];
}
