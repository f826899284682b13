# Settings of every test node, on NixOS and on Debian.
{
  # Server and client in one, talking to nothing but itself.
  agent = node: {
    bind_addr = "127.0.0.1";
    advertise = {
      http = "127.0.0.1";
      rpc = "127.0.0.1";
      serf = "127.0.0.1";
    };
    disable_update_check = true;
    # Collecting stats every second takes much of an emulated machine's time.
    telemetry.collection_interval = "5s";
    server = {
      enabled = true;
      bootstrap_expect = 1;
      # An emulated machine can stall for longer than the default.
      heartbeat_grace = "2m";
    };
    client = {
      enabled = true;
      network_interface = "lo";
      cpu_total_compute = 2000;
      options."fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault";
    };
    consul = {
      address = "unix:///var/lib/nomad/consul.sock";
      auto_advertise = false;
      server_auto_join = false;
      client_auto_join = false;
    };
    plugin = {
      raw_exec.config.enabled = node.rawExec;
      # The test image cannot be pulled again. HCL's JSON reader needs a scalar beside a block.
      docker.config = {
        allow_privileged = false;
        gc.image = false;
      };
    };
  };

  driver = {
    version = "580.95.05"; # the simulator's
    # nixpkgs has this rule for the module named nvidia.
    udevRule = systemctl: ''
      KERNEL=="vhost_net", RUN+="${systemctl} --no-block restart nvidia-container-toolkit-cdi-generator.service"
    '';
  };

  docker = {
    bridge = "none";
    iptables = false;
    ip6tables = false;
  };
}
