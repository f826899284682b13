{
  imports = [
    ./options.nix
    ./agent.nix
    ./driver.nix
    ./containers.nix
    ./diagnostics.nix
    ./rescue.nix
  ];
}
