# Runs `nomad-gpu rescue`. One machine of a cluster is enough, and it needs neither GPU nor agent.
{ config, lib, ... }:

let
  inherit (config.services.nomad.nvidia) package rescue;
in
{
  options.services.nomad.nvidia.rescue = {
    enable = lib.mkEnableOption "moving Nomad's allocations off failed GPUs";

    extraArgs = lib.mkOption {
      type = lib.types.listOf lib.types.str;
      default = [ ];
      example = [ "--dry-run" ];
      description = "More arguments for {command}`nomad-gpu rescue`.";
    };

    environment = lib.mkOption {
      type = lib.types.attrsOf lib.types.str;
      default = { };
      example.NOMAD_ADDR = "https://127.0.0.1:4646";
      description = "Variables of the {command}`nomad` command. All users can read them.";
    };

    environmentFile = lib.mkOption {
      type = lib.types.nullOr lib.types.str;
      default = null;
      example = "/run/secrets/gpu-rescue.env";
      description = "A file with a line `NOMAD_TOKEN=...`. Only root need be able to read it.";
    };

    credentials = lib.mkOption {
      type = lib.types.attrsOf lib.types.str;
      default = { };
      example.NOMAD_CLIENT_KEY = "/run/secrets/nomad-cli-key.pem";
      description = "Variables that name a file. The service gets a private copy of each.";
    };
  };

  config = lib.mkIf rescue.enable {
    assertions = [
      {
        assertion = !(rescue.environment ? NOMAD_TOKEN);
        message = ''
          services.nomad.nvidia.rescue.environment.NOMAD_TOKEN would be in the Nix store, which all
          users can read. Put it in services.nomad.nvidia.rescue.environmentFile.
        '';
      }
    ];

    environment.systemPackages = [ package ];

    systemd.services.nomad-gpu-rescue = {
      description = "Move Nomad's allocations off failed GPUs";
      wantedBy = [ "multi-user.target" ];
      after = [ "nomad.service" ];
      environment = rescue.environment // lib.mapAttrs (name: _: "%d/${name}") rescue.credentials;
      script = "exec ${lib.getExe' package "nomad-gpu"} rescue ${lib.escapeShellArgs rescue.extraArgs}";
      serviceConfig = {
        DynamicUser = true;
        EnvironmentFile = lib.optional (rescue.environmentFile != null) rescue.environmentFile;
        LoadCredential = lib.mapAttrsToList (name: file: "${name}:${file}") rescue.credentials;
        Restart = "always";
        RestartSec = 10;
        SuccessExitStatus = 143;
      };
    };
  };
}
