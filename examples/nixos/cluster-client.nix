# An x86-64 NVSwitch machine that joins a cluster, and serves GPU metrics to Prometheus.
{
  hardware.nvidia = {
    datacenter.enable = true;
    open = true;
    nvidiaPersistenced = true;
  };

  services.nomad = {
    enable = true;
    # The exec driver and bridge networks need root.
    dropPrivileges = false;

    settings.client = {
      enabled = true;
      node_class = "gpu";
      server_join.retry_join = [ "nomad.example.org" ];
    };

    nvidia = {
      enable = true;
      openFirewall = true;
      settings.metrics_address = "0.0.0.0:9400";
    };
  };
}
