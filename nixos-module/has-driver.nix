# Whether a NixOS configuration includes NVIDIA's driver.
config:
config.hardware.nvidia.datacenter.enable
|| builtins.elem "nvidia" config.services.xserver.videoDrivers
