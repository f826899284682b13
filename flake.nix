{
  description = "NVIDIA GPUs for HashiCorp Nomad";

  inputs.nixpkgs.url = "github:NixOS/nixpkgs/nixos-26.05";

  outputs =
    { self, nixpkgs }:
    let
      inherit (nixpkgs) lib;

      pkgsFor = lib.genAttrs [ "x86_64-linux" "aarch64-linux" ] (
        system:
        import nixpkgs {
          inherit system;
          # For the demo and the checks. The packages need no such permission.
          config.allowUnfreePredicate = package: lib.getName package == "nomad";
        }
      );
      eachSystem = f: lib.mapAttrs (system: pkgs: f pkgs self.packages.${system}) pkgsFor;
    in
    {
      packages = eachSystem (
        pkgs: packages: {
          default = pkgs.callPackage ./nix/package.nix { };
          with-nvidia = packages.default.override { nvidiaGpuSupport = true; };
        }
      );

      overlays.default = import ./nix/overlay.nix;

      nixosModules.default = ./nixos-module;

      apps = eachSystem (
        pkgs: packages: {
          demo = {
            type = "app";
            program = lib.getExe (pkgs.callPackage ./nix/demo.nix { nomad-gpu = packages.with-nvidia; });
            meta.description = "Run a GPU job on a throw-away Nomad";
          };
        }
      );

      devShells = eachSystem (
        pkgs: packages: {
          default = pkgs.callPackage ./nix/shell.nix { nomad-gpu = packages.with-nvidia; };
        }
      );

      formatter = eachSystem (pkgs: _: pkgs.nixfmt-tree);

      checks = eachSystem (pkgs: packages: import ./nix/checks.nix { inherit pkgs packages; });
    };
}
