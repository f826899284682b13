{
  imports = [
    ./options.nix
    ./agent.nix
    ./driver.nix
    ./containers.nix
    ./cdi.nix
    ./diagnostics.nix
    ./rescue.nix
  ];
}
