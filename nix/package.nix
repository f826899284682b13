{
  lib,
  python3Packages,
  addBinToPathHook,
  versionCheckHook,
  writableTmpDirAsHomeHook,

  # Without it the plugin loads, reports no GPUs, and says how to turn this on.
  nvidiaGpuSupport ? false,
  # The tests read the manual, so a build with them changes whenever that does.
  withTests ? false,
}:

let
  sources = import ./sources.nix;
in
python3Packages.buildPythonApplication {
  pname = "nomad-gpu";
  version = lib.head (
    lib.match ''.*__version__ = "([^"]+)".*'' (lib.readFile ../plugin/nomad_gpu/__init__.py)
  );
  pyproject = true;

  src = lib.fileset.toSource {
    root = ../.;
    fileset = lib.fileset.unions (
      map (lib.fileset.fileFilter (file: !file.hasExt "pyc")) (
        sources.product ++ lib.optionals withTests sources.tests
      )
    );
  };

  postPatch = ''
    touch README.md
  ''
  + lib.optionalString (!nvidiaGpuSupport) ''
    substituteInPlace plugin/nomad_gpu/nvml/library.py \
      --replace-fail '"/run/opengl-driver/lib",' ""
  '';

  build-system = [ python3Packages.hatchling ];

  dependencies =
    with python3Packages;
    [
      google-re2
      grpcio
      httpcore
      httpx
      msgpack
      msgspec
      prometheus-client
      protobuf
      pyhcl
      pyyaml
      rich
      tomli-w
      wsproto
    ]
    ++ lib.optional nvidiaGpuSupport nvidia-ml-py;

  pythonRemoveDeps = lib.optional (!nvidiaGpuSupport) "nvidia-ml-py";

  # The simulator would otherwise want a C compiler at run time.
  postInstall = ''
    PYTHONPATH=plugin python -m nomad_gpu.sim.library \
      "$out/${python3Packages.python.sitePackages}/nomad_gpu/sim/libnvidia-ml.so.1"
  '';

  nativeCheckInputs = [
    addBinToPathHook
    versionCheckHook
    writableTmpDirAsHomeHook
  ]
  ++ lib.optionals withTests (
    with python3Packages;
    [
      hypothesis
      nvidia-ml-py
      psutil
      pytest-timeout
      pytestCheckHook
    ]
  );

  enabledTestPaths = [ "tests/unit" ];

  # Nomad does not start if a plugin fails to import.
  pythonImportsCheck = [ "nomad_gpu.nomad.server" ];

  # The tests use the binding either way, so make sure that it stays behind.
  disallowedRequisites = lib.optional (!nvidiaGpuSupport) python3Packages.nvidia-ml-py;

  passthru = { inherit nvidiaGpuSupport; };

  meta = {
    description = "NVIDIA device plugin for HashiCorp Nomad";
    license = lib.licenses.mit;
    mainProgram = "nomad-gpu";
    platforms = lib.platforms.linux;
  };
}
