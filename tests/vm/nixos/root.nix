{
  name = "nomad-gpu-root";
  imports = [ ./harness.nix ];

  nodes.machine.services.nomad.dropPrivileges = false;

  suiteOptions = [ "--drivers=raw_exec" ];
}
