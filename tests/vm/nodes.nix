# The nodes that tests/host runs on. Each is a NixOS test, and a set-up of the Debian guest.
#
#   dropPrivileges    unless set, as nixpkgs has it
#   docker, rawExec   the task drivers
#   driver            whether NVIDIA's driver is configured, which brings in the toolkit
#   nvidiaGpuSupport  the package's flag
#   profile           the simulated machine
#   settings          the plugin's
#   suite             options for tests/host
let
  defaults = {
    docker = false;
    rawExec = false;
    driver = false;
    nvidiaGpuSupport = true;
    profile = "rtx2080";
    settings.nvml_library = "/dev/shm/simulated-gpu/lib/libnvidia-ml.so.1";
  };
in
builtins.mapAttrs (_: node: defaults // node) {
  # What the manual's example gives on a machine with a driver.
  toolkit = {
    dropPrivileges = false;
    docker = true;
    driver = true;
    profile = "nvlink-pairs-4";
    settings = { };
    suite = [
      "--drivers=docker"
      "--guarded"
      "--toolkit"
    ];
  };

  # What `nvidia.enable = true` gives by itself: a dynamic user, Docker and the guard.
  unprivileged = {
    docker = true;
    suite = [
      "--drivers=docker"
      "--guarded"
    ];
  };

  # Its GPUs differ in their links, so they are offered as slots.
  root = {
    dropPrivileges = false;
    rawExec = true;
    profile = "nvlink-pairs-4";
    settings = { };
    suite = [
      "--drivers=raw_exec"
      "--confined"
    ];
  };

  disabled = {
    settings = defaults.settings // {
      enabled = false;
    };
    suite = [ "--state=disabled" ];
  };

  flag-off = {
    nvidiaGpuSupport = false;
    suite = [ "--state=unsupported" ];
  };
}
