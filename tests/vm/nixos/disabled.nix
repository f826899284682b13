{
  name = "nomad-gpu-disabled";
  imports = [ ./harness.nix ];

  nodes.machine.services.nomad.nvidia.settings.enabled = false;

  suiteOptions = [ "--state=disabled" ];
}
