{
  name = "nomad-gpu-flag-off";
  imports = [ ./harness.nix ];

  nodes.machine =
    { pkgs, ... }:
    {
      services.nomad.nvidia.package = pkgs.callPackage ../../.. { };
    };

  suiteOptions = [ "--state=unsupported" ];
}
