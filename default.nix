# For `nix-build`, `nix-build --arg nvidiaGpuSupport true` and `pkgs.callPackage`.
{
  pkgs ? import <nixpkgs> { },
  nvidiaGpuSupport ? false,
}:

pkgs.callPackage ./nix/package.nix { inherit nvidiaGpuSupport; }
