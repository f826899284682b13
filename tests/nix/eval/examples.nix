{ pkgs }:

let
  inherit (pkgs) lib;
  inherit (import ./nixos.nix pkgs) evaluates pluginConfig withModule;

  folder = ../../../examples/nixos;
  examples = lib.mapAttrs (name: _: withModule [ (folder + "/${name}") ]) (builtins.readDir folder);
  cluster = examples."cluster-client.nix";
in
lib.mapAttrs' (name: config: lib.nameValuePair "${name} evaluates" (evaluates config)) examples
// {
  "the workstation shares its GPU" = (pluginConfig examples."workstation.nix").replicas == 4;
  "data-centre mode gets /run/opengl-driver" = cluster.hardware.graphics.enable;
  "the NVIDIA units that Nomad waits for exist" =
    let
      units = lib.filter (lib.hasPrefix "nvidia-") cluster.systemd.services.nomad.after;
    in
    units != [ ] && lib.all (unit: cluster.systemd.units ? ${unit}) units;
}
