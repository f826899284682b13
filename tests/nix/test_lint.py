from tests.nix import project, tools


def test_nix_parses_every_file():
    files = project.files("*.nix")
    assert project.ROOT / "flake.nix" in files
    tools.instantiate("--parse", *files)


def test_statix():
    for file in project.files("*.nix"):
        tools.run(tools.linter("statix"), "check", "--format=errfmt", file)


def test_deadnix():
    tools.run(tools.linter("deadnix"), "--fail", *project.files("*.nix"))


def test_workflows():
    shellcheck = f"-shellcheck={tools.linter('shellcheck')}"
    tools.run(tools.linter("actionlint"), shellcheck, *project.files(".github/workflows/*"))


def test_shell_scripts():
    shebangs = (b"#!/bin/sh", b"#!/usr/bin/env bash")
    scripts = [file for file in project.files("*") if file.read_bytes().startswith(shebangs)]
    tools.run(tools.linter("shellcheck"), *scripts)
