final: _prev: { nomad-gpu = final.callPackage ./package.nix { }; }
