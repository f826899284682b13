# NVIDIA's driver as a user configures it, but with the simulator in its package. The toolkit is real.
{
  config,
  lib,
  pkgs,
  ...
}:

let
  inherit (import ../common.nix) driver;

  files = pkgs.runCommand "simulated-nvidia-${driver.version}" { } ''
    sh ${../make-driver} $out ${driver.version}
  '';
in
{
  # A test machine overrides this option, even where it is forced.
  services.xserver.videoDrivers = lib.mkOverride 0 [ "nvidia" ];

  hardware.nvidia = {
    open = true;
    nvidiaSettings = false;
    videoAcceleration = false;
    package = files // {
      inherit (driver) version;
      bin = files;
      firmware = files;
      open = pkgs.runCommand "no-kernel-modules" { } "mkdir -p $out/lib/modules";
      persistenced = null;
      useProfiles = false;
    };
  };

  services.udev.extraRules = driver.udevRule (lib.getExe' config.systemd.package "systemctl");

  systemd.services.simulated-gpu.before = [ "nvidia-container-toolkit-cdi-generator.service" ];
}
