{
  mkShell,
  actionlint,
  deadnix,
  nomad,
  nomad-gpu,
  python3,
  ruff,
  shellcheck,
  statix,
}:

mkShell {
  packages = [
    (python3.withPackages (
      ps:
      nomad-gpu.dependencies
      ++ (with ps; [
        hypothesis
        mypy
        psutil
        pytest
        pytest-testinfra
        pytest-timeout
        pytest-xdist
      ])
    ))
    actionlint
    deadnix
    nomad
    ruff
    shellcheck
    statix
  ];

  # The working tree's code, under the names that Nomad and the tests look for.
  shellHook = ''
    root=$(git rev-parse --show-toplevel 2>/dev/null || pwd)
    export PYTHONPATH=$root/plugin PATH=$root/build/bin:$PATH
    python ${./write_launchers.py} "$root/pyproject.toml" "$root/build/bin"
    unset root
  '';
}
