# One machine with one GPU, which is its own Nomad cluster. Up to four jobs use it at once.
{
  services.xserver.videoDrivers = [ "nvidia" ];
  hardware.nvidia.open = true;

  services.nomad = {
    enable = true;
    # Only root can confine raw_exec tasks and limit GPU memory.
    dropPrivileges = false;

    settings = {
      bind_addr = "127.0.0.1";
      advertise = {
        http = "127.0.0.1";
        rpc = "127.0.0.1";
        serf = "127.0.0.1";
      };
      server = {
        enabled = true;
        bootstrap_expect = 1;
      };
      client.enabled = true;
    };

    nvidia = {
      enable = true;
      # Replicas have no memory limit. If jobs can say how many GiB they need, prefer
      # `settings.memory_on_demand = true`.
      settings.replicas = 4;
    };
  };
}
