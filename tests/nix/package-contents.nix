# What only a build can show about the two packages.
{
  callPackage,
  closureInfo,
  runCommand,
  packages,
}:

let
  pluginDir = callPackage ../../nix/plugin-dir.nix { nomad-gpu = packages.with-nvidia; };
  code = package: "${package}/bin ${package}/lib/python*/site-packages/nomad_gpu";
  closure = package: "${closureInfo { rootPaths = [ package ]; }}/store-paths";
in
runCommand "nomad-gpu-package-contents" { } ''
  absent() {
    if grep "$@"; then exit 1; fi
  }
  set -x

  test "$(ls -A ${pluginDir}/bin)" = nomad-device-nvidia
  test -x ${pluginDir}/bin/nomad-device-nvidia

  grep nvidia-ml-py ${closure packages.with-nvidia}
  absent nvidia-ml-py ${closure packages.default}

  grep -rl /run/opengl-driver ${code packages.with-nvidia}
  absent -rl /run/opengl-driver ${code packages.default}

  absent -rl 'export PYTHONPATH' ${packages.with-nvidia}/bin

  set +x
  touch $out
''
