"""The command line that an engine gives to runc or crun."""

AS_NVIDIA = "--as-nvidia"  # the guard's own option, which Docker's `nvidia` runtime passes first

_STARTING_COMMANDS = {"create", "run", "restore"}
_OTHER_COMMANDS = {
    *("checkpoint", "delete", "events", "exec", "features", "help", "kill", "list"),
    *("pause", "ps", "resume", "spec", "start", "state", "update"),
}
# Global options whose value is the next word, which might look like a subcommand.
_TAKING_A_VALUE = {"root", "log", "log-format", "log-level", "criu", "cgroup-manager", "rootless"}


class RuncArgs:
    """Finds the subcommand and a few options. `arguments` is all that is to be passed on."""

    def __init__(self, arguments: list[str]) -> None:
        # Docker does not tell a runtime which of its names a container asked for.
        self.as_nvidia = arguments[:1] == [AS_NVIDIA]
        self.arguments = arguments[1:] if self.as_nvidia else arguments

    @property
    def command(self) -> str | None:
        position = self._command_position()
        return None if position is None else self.arguments[position]

    @property
    def starts_a_container(self) -> bool:
        return self.command in _STARTING_COMMANDS

    @property
    def deletion(self) -> list[str]:
        """The arguments that delete what `create` made."""
        return [
            *self.arguments[: self._command_position()],
            "delete",
            "--force",
            self.container_id,
        ]

    @property
    def container_id(self) -> str:
        """Engines put it last."""
        return self.arguments[-1]

    @property
    def pid_file(self) -> str | None:
        return self._value("pid-file")

    @property
    def bundle(self) -> str:
        return self._value("bundle", "b") or "."

    @property
    def log_file(self) -> str | None:
        return self._value("log")

    def _command_position(self) -> int | None:
        """The subcommand's index. Unknown words are skipped, so no new option can hide `create`."""
        pairs = zip(["", *self.arguments], self.arguments, strict=False)
        for position, (previous, word) in enumerate(pairs):
            if (
                _option_name(previous) not in _TAKING_A_VALUE
                and word in _STARTING_COMMANDS | _OTHER_COMMANDS
            ):
                return position
        return None

    def _value(self, *names: str) -> str | None:
        """The value of the last option with one of these names."""
        last_value = None
        for word, following in zip(self.arguments, [*self.arguments[1:], ""], strict=False):
            option, joined, value = word.partition("=")
            if _option_name(option) in names:
                last_value = value if joined else following
        return last_value


def _option_name(word: str) -> str | None:
    return word.lstrip("-") if word.startswith("-") else None
