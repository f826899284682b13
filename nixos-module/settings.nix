# The plugin's settings, as arguments for `mkOption`. This takes `lib.types` alone, so that a test
# without nixpkgs can hold it against the plugin's own declarations.
types: {
  enabled = {
    type = types.bool;
    default = true;
    description = "Whether to look for GPUs. When false, NVML is never loaded.";
  };

  ignored_gpu_ids = {
    type = types.listOf types.str;
    default = [ ];
    example = [
      "GPU-fef8089b"
      "0000:3b:00.0"
    ];
    description = ''
      GPUs to leave alone, by UUID, UUID prefix or PCI address. A GPU covers its MIG slices.
    '';
  };

  fingerprint_period = {
    type = types.str;
    default = "1m";
    example = "30s";
    description = ''
      How often to look for added or changed GPUs, as a Go duration. Health does not wait for it.
    '';
  };

  nvml_library = {
    type = types.str;
    default = "";
    example = "/usr/lib/wsl/lib/libnvidia-ml.so.1";
    description = ''
      Path of {file}`libnvidia-ml.so.1`. When empty, the plugin finds the system's driver.
    '';
  };

  state_dir = {
    type = types.str;
    default = "/var/lib/nomad-gpu";
    description = ''
      Folder for the control socket, remembered faults and grants. With another than the default,
      {command}`nomad-gpu` needs `--state-dir`.
    '';
  };

  access = {
    type = types.enum [
      "toolkit"
      "guarded"
    ];
    default = "toolkit";
    description = ''
      How a task gets its GPUs. `"toolkit"` sets {env}`NVIDIA_VISIBLE_DEVICES` and isolates nothing.
      `"guarded"` issues grants, and is chosen by {option}`services.nomad.nvidia.guard.enable`.
      Drain the node before changing it.
    '';
  };

  cuda_visible_devices = {
    type = types.bool;
    default = false;
    description = "Whether to also set {env}`CUDA_VISIBLE_DEVICES`, for `raw_exec` tasks.";
  };

  fatal_xids = {
    type = types.listOf (types.ints.between 1 999);
    default = [ ];
    example = [ 94 ];
    description = "Xid errors that withdraw a GPU, whatever the built-in table says.";
  };

  ignored_xids = {
    type = types.listOf (types.ints.between 1 999);
    default = [ ];
    example = [ 109 ];
    description = "Xid errors that never withdraw a GPU, whatever the built-in table says.";
  };

  fatal_reasons = {
    type = types.listOf types.str;
    default = [ ];
    example = [ "nvlinks-down" ];
    description = "Codes of reasons that withdraw a GPU, where they would only degrade it.";
  };

  ignored_reasons = {
    type = types.listOf types.str;
    default = [ ];
    example = [ "remap-failed" ];
    description = "Codes of reasons that only degrade a GPU, where they would withdraw it.";
  };

  placement = {
    type = types.enum [
      "scheduler"
      "best-linked"
    ];
    default = "scheduler";
    description = ''
      Who picks a job's GPUs on this node. With `"best-linked"` the plugin does, by their links,
      and jobs can no longer pin a GPU by its UUID.
    '';
  };

  group_name = {
    type = types.str;
    default = "";
    example = "mixed";
    description = ''
      One group name for all whole GPUs, so that a task can have cards of several models. When
      empty, each model is a group.
    '';
  };

  mig_type = {
    type = types.str;
    default = "gpu";
    example = "gpu-mig";
    description = ''
      Device type of MIG slices. Any but `"gpu"` keeps jobs that ask for `nvidia/gpu` off them.
    '';
  };

  group_by = {
    type = types.enum [
      "model"
      "island"
    ];
    default = "model";
    description = ''
      What makes a device group. With `"island"`, the GPUs of one `device` block are always well
      linked.
    '';
  };

  island_by = {
    type = types.enum [
      "auto"
      "nvlink"
      "pcie_switch"
      "numa"
    ];
    default = "auto";
    description = ''
      The link that every two GPUs of an island share. `"auto"` is NVLink if there is any, and
      otherwise the NUMA node.
    '';
  };

  replicas = {
    type = types.ints.between 1 128;
    default = 1;
    example = 4;
    description = ''
      How many tasks may share one GPU, by time-slicing and with no memory limit.
    '';
  };

  shared_gpu_ids = {
    type = types.listOf types.str;
    default = [ ];
    example = [ "GPU-fef8089b" ];
    description = ''
      The GPUs that `replicas` applies to, written like `ignored_gpu_ids`. When empty, all.
    '';
  };

  shared_type = {
    type = types.str;
    default = "gpu";
    example = "gpu-shared";
    description = ''
      Device type of shared GPUs. Any but `"gpu"` keeps jobs that ask for `nvidia/gpu` off them.
    '';
  };

  memory_gpu_ids = {
    type = types.listOf types.str;
    default = [ ];
    example = [ "all" ];
    description = ''
      Cards to offer by the GiB, as `nvidia/gpu-memory`: written like `ignored_gpu_ids`, or
      `[ "all" ]`.
    '';
  };

  memory_overrun = {
    type = types.enum [
      "kill"
      "warn"
    ];
    default = "kill";
    description = ''
      What happens to a task that uses more GPU memory than it reserved. `"kill"` needs
      {option}`services.nomad.dropPrivileges` to be off; otherwise it is only reported.
    '';
  };

  metrics_address = {
    type = types.str;
    default = "";
    example = "127.0.0.1:9400";
    description = "`host:port` on which to serve Prometheus metrics. When empty, nothing listens.";
  };
}
