# What `services.nomad.nvidia.enable = true` gives by default: a dynamic user, Docker and the guard.
{
  name = "nomad-gpu-unprivileged";
  imports = [ ./harness.nix ];

  nodes.machine.services.nomad.enableDocker = true;

  suiteOptions = [
    "--drivers=docker"
    "--guarded"
  ];
}
