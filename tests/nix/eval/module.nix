{ pkgs }:

let
  inherit (pkgs) lib;
  inherit (import ./nixos.nix pkgs)
    driver
    driverless
    drv
    evaluates
    node
    pluginConfig
    refuses
    throws
    warns
    withModule
    withoutModule
    ;

  nvidia = values: { services.nomad.nvidia = values; };

  rawExec.services.nomad.settings.plugin.raw_exec.config.enabled = true;
  byTheGib = nvidia { settings.memory_gpu_ids = [ "all" ]; };
  onDemand = nvidia { settings.memory_on_demand = true; };
  dynamicUser = module: {
    imports = [ module ];
    services.nomad.dropPrivileges = true;
  };

  plain = node { };
  inherit (plain.services.nomad.nvidia) package;
  unitHas = text: lib.hasInfix text plain.systemd.units."nomad.service".text;
  bare = driverless { };
  validates = config: lib.any (check: check.name == "nomad-config-check") config.system.checks;
  asRoot = node {
    services.nomad = {
      dropPrivileges = false;
      nvidia.settings.state_dir = "/srv/gpu";
    };
  };
  metrics =
    openFirewall:
    (node (nvidia {
      inherit openFirewall;
      settings.metrics_address = "[::]:9400";
    })).networking.firewall.allowedTCPPorts;

  rejects = settings: throws (pluginConfig (node (nvidia { inherit settings; })));
in
{
  "imported but not enabled, it changes nothing" =
    let
      modules = [
        driver
        { services.nomad.enable = true; }
      ];
    in
    drv (withModule modules) == drv (withoutModule modules);

  "the agent may read the kernel's log, but with raw_exec only if asked" =
    unitHas "CAP_SYSLOG"
    && !lib.hasInfix "CAP_SYSLOG" (node (dynamicUser rawExec)).systemd.units."nomad.service".text;

  "it evaluates" = evaluates plain;
  "with no driver, it warns of that alone" =
    lib.hasSuffix ".drv" (drv bare) && map (lib.hasInfix "No NVIDIA driver") bare.warnings == [ true ];
  "with no driver, it asks for none" =
    !bare.hardware.graphics.enable
    && !bare.hardware.nvidia-container-toolkit.enable
    && !(bare.systemd.services ? nomad-gpu-uvm);
  "warns of containers with no libcuda" = warns "no libcuda" {
    hardware.nvidia-container-toolkit.enable = false;
  };
  "warns of no /run/opengl-driver" = warns "/run/opengl-driver" {
    hardware.graphics.enable = lib.mkForce false;
  };
  "a switch to another driver is stopped" =
    lib.hasInfix plain.hardware.nvidia.package.version plain.system.preSwitchChecks.nomad-gpu-driver;

  "Nomad checks its settings, unless told not to" =
    validates plain && !validates (node (nvidia { validateAgentConfig = false; }));
  "blocks may be written as lists" =
    let
      listed = node {
        services.nomad.settings = {
          client = lib.mkForce [ { enabled = true; } ];
          plugin = [ { docker = [ { config = [ { gc.image = false; } ]; } ]; } ];
        };
      };
      inherit (listed.services.nomad.settings.plugin.docker) config;
    in
    evaluates listed
    && pluginConfig listed == pluginConfig plain
    && !config.gc.image
    && config ? allow_runtimes;
  "a client's mode may come from a file" = evaluates (node {
    services.nomad = {
      settings.client.enabled = false;
      extraSettingsPaths = [ "/run/secrets/nomad.hcl" ];
    };
  });
  "refuses a state_dir that is set behind its back" = refuses "sets state_dir" {
    services.nomad.settings.plugin.nomad-device-nvidia.config.state_dir = "/var/lib/other";
  };
  "Podman's group is only for an agent with its driver" =
    !lib.hasInfix "=podman"
      (node { virtualisation.podman.enable = true; }).systemd.units."nomad.service".text;

  "the package has the flag on" = package.nvidiaGpuSupport;
  "nomad-gpu is on PATH" = lib.elem package plain.environment.systemPackages;
  "Nomad's directory has the plugin alone" =
    map (directory: directory.entries) plain.services.nomad.extraSettingsPlugins == [
      { "bin/nomad-device-nvidia" = "${package}/bin/nomad-device-nvidia"; }
    ];
  "the build checks the settings" =
    map (check: check.settings) (
      lib.filter (check: check.name == "nomad-gpu-settings-check") plain.system.checks
    ) == [ (builtins.toJSON (pluginConfig plain)) ];

  "the unit makes both state directories" =
    unitHas "\nStateDirectory=nomad\n" && unitHas "\nStateDirectory=nomad-gpu\n";
  "the unit sets no PYTHONPATH" = !unitHas "PYTHONPATH";
  "a dynamic user can write alloc_mounts_dir" =
    lib.hasPrefix "/var/lib/nomad/" plain.services.nomad.settings.client.alloc_mounts_dir;
  "root keeps Nomad's alloc_mounts_dir" = !(asRoot.services.nomad.settings.client ? alloc_mounts_dir);
  "root may keep state anywhere" = evaluates asRoot && (pluginConfig asRoot).state_dir == "/srv/gpu";

  "Nomad starts after the NVIDIA units" =
    lib.elem "nvidia-persistenced.service" plain.systemd.services.nomad.after;
  "nvidia_uvm is loaded first" =
    lib.elem "nomad.service" plain.systemd.services.nomad-gpu-uvm.before;
  "a disabled plugin loads no module" =
    !((node (nvidia { settings.enabled = false; })).systemd.services ? nomad-gpu-uvm);

  "openFirewall opens the metrics port" = metrics true == [ 9400 ];
  "the port is closed otherwise" = metrics false == [ ];

  "a misspelt setting is an error" = rejects { replica = 2; };
  "a value out of range is an error" = rejects { replicas = 0; };
  "a value of the wrong type is an error" = rejects { ignored_gpu_ids = "GPU-fef8089b"; };
  "a good value is not" = !rejects { replicas = 2; };

  "refuses a state_dir that a dynamic user cannot write" = refuses "state_dir" (nvidia {
    settings.state_dir = "/srv/gpu";
  });
  "refuses openFirewall with no address" = refuses "openFirewall" (nvidia {
    openFirewall = true;
  });

  "rescue runs with no agent, and with private copies of its keys" =
    let
      system = withModule [
        (nvidia {
          rescue = {
            enable = true;
            credentials.NOMAD_CLIENT_KEY = "/run/key";
          };
        })
      ];
      has = text: lib.hasInfix text system.systemd.units."nomad-gpu-rescue.service".text;
    in
    evaluates system && has "LoadCredential=NOMAD_CLIENT_KEY:/run/key" && has "=%d/NOMAD_CLIENT_KEY";
  "refuses a token in the store" = refuses "environmentFile" (nvidia {
    rescue = {
      enable = true;
      environment.NOMAD_TOKEN = "secret";
    };
  });

  "warns without an agent" = warns "services.nomad.enable" { services.nomad.enable = false; };
  "warns without a client" = warns "client.enabled" {
    services.nomad.settings.client.enabled = false;
  };
  "warns of an ignored block" = warns "plugin.nvidia-gpu" {
    services.nomad.settings.plugin.nvidia-gpu.config.enabled = true;
  };
  "warns of memory limits that it cannot keep" =
    warns "memory_overrun" (dynamicUser byTheGib) && warns "memory_overrun" (dynamicUser onDemand);
  "and gives the agent no right to kill" =
    !lib.hasInfix "CAP_KILL"
      (node (dynamicUser byTheGib)).systemd.units."nomad.service".text;
  "raw_exec and memory by the GiB each need a choice of privileges" =
    lib.all (refuses "dropPrivileges = false makes it root") [
      rawExec
      byTheGib
      onDemand
      { services.nomad.settings.client.options."driver.raw_exec.enable" = "1"; }
    ];
  "either choice will do" =
    evaluates (node (dynamicUser rawExec))
    && evaluates (node {
      imports = [
        rawExec
        byTheGib
      ];
      services.nomad.dropPrivileges = false;
    });
  "the agent is never made root" = plain.services.nomad.dropPrivileges;
  "a setting that is unset is left out" = !(pluginConfig plain ? cuda_visible_devices);
  "warns of a flag-off package" = warns "nvidiaGpuSupport" (nvidia {
    package = pkgs.callPackage ../../.. { };
  });
}
