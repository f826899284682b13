{ pkgs, packages }:

let
  inherit (pkgs) lib;

  # Fails at evaluation, so `nix flake check --no-build` sees it too.
  evaluationTests =
    name: file:
    let
      results = import file { inherit pkgs; };
      claims = lib.attrNames results;
      failed = lib.filter (claim: !results.${claim}) claims;
    in
    assert lib.assertMsg (failed == [ ]) "${name}: not true:\n${lib.concatLines failed}";
    pkgs.writeText "${name}-${toString (lib.length claims)}-passed" (lib.concatLines claims);

  inherit (pkgs.testers) runNixOSTest;
in
{
  package = packages.default.override { withTests = true; };
  package-with-nvidia = packages.with-nvidia.override { withTests = true; };

  package-contents = pkgs.callPackage ../tests/nix/package-contents.nix { inherit packages; };

  eval-package = evaluationTests "eval-package" ../tests/nix/eval/package.nix;
  eval-module = evaluationTests "eval-module" ../tests/nix/eval/module.nix;
  eval-guard = evaluationTests "eval-guard" ../tests/nix/eval/guard.nix;
  eval-examples = evaluationTests "eval-examples" ../tests/nix/eval/examples.nix;
  eval-guest = evaluationTests "eval-guest" ../tests/nix/eval/guest.nix;
}
// lib.concatMapAttrs (name: _: {
  "vm-${name}" = runNixOSTest (import ../tests/vm/nixos/harness.nix name);
}) (import ../tests/vm/nodes.nix)
