# What the module writes, as functions of plain values. They use only builtins, so that the tests
# can give their results to a real Nomad, systemd and Docker on a machine without nixpkgs.
rec {
  # Nomad starts a plugin only if a block is labelled with its file name.
  label = "nomad-device-nvidia";

  # Nomad reads a plugin's strings as templates.
  pluginConfig =
    let
      escape =
        value:
        if builtins.isString value then
          builtins.replaceStrings [ "\${" "%{" ] [ "$\${" "%%{" ] value
        else if builtins.isList value then
          map escape value
        else
          value;
    in
    settings:
    let
      # Nomad's JSON reader takes null for an empty string.
      unset = builtins.filter (name: settings.${name} == null) (builtins.attrNames settings);
    in
    builtins.mapAttrs (_: escape) (removeAttrs settings unset);

  # Nomad's JSON takes a block as an object, or as a list of objects. This gives it as one object.
  block =
    value:
    let
      merge =
        a: b:
        if builtins.isAttrs a && builtins.isAttrs b then
          a // builtins.mapAttrs (key: new: if a ? ${key} then merge a.${key} new else new) b
        else if builtins.isList a && builtins.isList b then
          a ++ b
        else
          b;
    in
    if builtins.isList value then builtins.foldl' merge { } value else value;

  # The `config` of one plugin, in whichever shape the agent's settings have it.
  configOf =
    name: settings:
    let
      each = value: if builtins.isList value then value else [ value ];
      inside = key: builtins.concatMap (item: each (item.${key} or [ ]));
    in
    block (inside "config" (inside name (inside "plugin" [ settings ])));

  # The user's settings with ours beneath them. NixOS cannot merge these itself, since it cannot
  # join a list with an object.
  agentSettings =
    { plugins, client }:
    settings:
    let
      theirs = block (settings.plugin or { });
      plugin =
        name: _:
        let
          config = plugins.${name} or { } // configOf name settings;
          # Nomad misreads an object that holds only objects, unless each is in a list.
          onlyBlocks = config != { } && builtins.all builtins.isAttrs (builtins.attrValues config);
        in
        block (theirs.${name} or { })
        // {
          config =
            if onlyBlocks then [ (builtins.mapAttrs (_: item: [ item ]) config) ] else config;
        };
      own = settings.client or { };
      added = removeAttrs client (builtins.attrNames (block own));
    in
    settings
    // {
      plugin = builtins.mapAttrs plugin (theirs // plugins);
    }
    // (
      if added == { } then
        { }
      else if builtins.isList own && own != [ ] then
        { client = [ (added // builtins.head own) ] ++ builtins.tail own; }
      else
        { client = added // block own; }
    );

  # Given to `nomad config validate` last, for what may come from files that exist only at run time.
  runTimeStandIn = {
    data_dir = "/var/lib/nomad";
    client.enabled = true;
    server.encrypt = "AAAAAAAAAAAAAAAAAAAAAA==";
  };

  # A pre-switch check, which is given the new system and the action.
  driverCheck = version: ''
    case "''${2-}" in boot | dry-activate) exit 0 ;; esac
    if read -r loaded 2>/dev/null </proc/driver/nvidia/version && [[ "$loaded " != *" ${version} "* ]]; then
      echo "This system has NVIDIA's driver ${version}, but another is loaded. Switching would take"
      echo "every GPU from Nomad. Drain the node, run 'nixos-rebuild boot', and reboot."
      exit 1
    fi
  '';

  # The units that look after the CDI file. `program` is cdi.py with its options.
  cdi = {
    # Additions to the [Service] section of nixpkgs' generator, whose ExecStart is `generator`.
    generator = program: generator: {
      # It writes here. In /run/cdi, a failure would empty the file and a stop would remove it.
      RuntimeDirectory = "nvidia-cdi-generator";
      # udev restarts the unit when the module is unloaded, too. That may be under way still, so
      # this is asked again after nixpkgs' wait for udev.
      ExecCondition = [ "${program} prepare" ];
      ExecStartPre = [ "${program} prepare" ];
      ExecStartPost = [ "${program} publish" ];
      ExecReload = [
        "${program} prepare"
        generator
        "${program} publish"
      ];
      # Nomad starts after this unit, and NVML can hang.
      TimeoutStartSec = "5min";
    };

    # The units named nomad-gpu-cdi, which run the generator again. Restart= would not start it
    # after a stop, and would open a driver that `nomad-gpu release` has closed.
    unit = {
      After = "nvidia-container-toolkit-cdi-generator.service";
      StartLimitIntervalSec = 0;
    };
    service = program: {
      Type = "oneshot";
      ExecStart = "${program} keep";
      # Its own words reach the journal, and systemd's on each start and end do not.
      SyslogLevel = "notice";
      LogLevelMax = "notice";
    };
    timer = {
      OnActiveSec = 30;
      OnUnitInactiveSec = 30;
      AccuracySec = 1;
    };
    # One path only. A second, for a file that does not exist, has systemd set up all the watches
    # again at each new name in the directory, and so miss that this file is replaced.
    path = stateDir: {
      PathChanged = "${builtins.replaceStrings [ "%" ] [ "%%" ] stateDir}/inventory.json";
    };
  };

  # What a client needs to work as systemd's dynamic user.
  unprivilegedClient = {
    # The default lies beside data_dir, where that user cannot write.
    alloc_mounts_dir = "/var/lib/nomad/alloc_mounts";
    # The default directory, by its real path. systemd makes data_dir a link, and Nomad refuses to
    # read a task's logs through one: "Path escapes the alloc directory".
    alloc_dir = "/var/lib/private/nomad/alloc";
  };

  # Whether these agent settings turn the raw_exec driver on, by its block or by the old option.
  hasRawExec =
    settings:
    let
      old = (block ((block (settings.client or { })).options or { }))."driver.raw_exec.enable" or false;
    in
    builtins.elem ((configOf "raw_exec" settings).enabled or old) [
      true
      "true"
      "1"
    ];

  # Opening /dev/kmsg takes this, where kernel.dmesg_restrict is set.
  kernelLogRights = [ "CAP_SYSLOG" ];

  # For systemd's StateDirectory: the directory's name below /var/lib, if it is there.
  stateDirectories =
    stateDir:
    let
      match = builtins.match "/var/lib/([[:alnum:]_][[:alnum:]_./-]*)" stateDir;
    in
    if match == null then [ ] else match;

  # The port of a `host:port`, or null.
  port =
    address:
    let
      match = builtins.match ".*:0*([1-9][0-9]{0,4})" address;
    in
    if match == null then null else builtins.fromJSON (builtins.head match);

  guard = rec {
    name = "nomad-gpu";

    # A store path here would restart Docker, and end every container, at each upgrade.
    path = "/run/current-system/sw/bin/nomad-gpu-runtime";

    # What is at that path. It starts the guard only to create a container for a Nomad task.
    launcher =
      program: runtime:
      builtins.replaceStrings
        [ "\nguard=/usr/local/bin/nomad-gpu-runtime\n" "\nengine_runtime=\n" ]
        [ "\nguard=${program}\n" "\nengine_runtime=${runtime}\n" ]
        (builtins.readFile ../plugin/nomad_gpu/install/templates/launcher);

    # Without runc, by which a job could go round the guard.
    allowRuntimes = [
      name
      "nvidia"
    ];

    docker = {
      default-runtime = name;
      runtimes = {
        ${name} = { inherit path; };
        nvidia = {
          inherit path;
          runtimeArgs = [ "--as-nvidia" ];
        };
      };
    };

    podman.engine = {
      runtime = name;
      runtimes.${name} = [ path ];
    };

    # /etc/nomad-gpu/runtime.json. A null leaves the guard's default in force.
    config =
      values:
      removeAttrs values (builtins.filter (key: values.${key} == null) (builtins.attrNames values));
  };
}
