# What the package's build sees. tests/nix builds and tests a copy of exactly this.
[
  ../LICENSE
  ../README.md
  ../plugin
  ../pyproject.toml

  # The unit tests, and what they hold against the code.
  ../docs
  ../examples
  ../nixos-module
  ../tests/conftest.py
  ../tests/support
  ../tests/unit
]
