{
  lib,
  writeShellScriptBin,
  nomad,
  nomad-gpu,
}:

writeShellScriptBin "nomad-gpu-demo" ''
  export NOMAD_BIN=''${NOMAD_BIN:-${lib.getExe' nomad "nomad"}}
  exec ${lib.getExe nomad-gpu} demo "$@"
''
