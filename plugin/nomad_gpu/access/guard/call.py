"""The command line that an engine gives to runc or crun."""

AS_NVIDIA = "--as-nvidia"

_STARTING = {"create", "run", "restore"}
_OTHERS = {
    *("checkpoint", "delete", "events", "exec", "features", "help", "kill", "list"),
    *("pause", "ps", "resume", "spec", "start", "state", "update"),
}
_TAKING_A_VALUE = {"root", "log", "log-format", "log-level", "criu", "cgroup-manager", "rootless"}


class Call:
    def __init__(self, arguments: list[str]) -> None:
        # Docker does not tell a runtime which of its names a container asked for.
        self.as_nvidia = arguments[:1] == [AS_NVIDIA]
        self.arguments = arguments[1:] if self.as_nvidia else arguments

    @property
    def starts_a_container(self) -> bool:
        """Unknown words are passed over, so that a new global option cannot hide `create`."""
        for previous, word in zip(["", *self.arguments], self.arguments, strict=False):
            if _option_name(previous) not in _TAKING_A_VALUE and word in _STARTING | _OTHERS:
                return word in _STARTING
        return False

    @property
    def bundle(self) -> str:
        return self._value("bundle", "b") or "."

    @property
    def log_file(self) -> str | None:
        return self._value("log")

    def _value(self, *names: str) -> str | None:
        found = None
        for word, following in zip(self.arguments, [*self.arguments[1:], ""], strict=False):
            option, joined, value = word.partition("=")
            if _option_name(option) in names:
                found = value if joined else following
        return found


def _option_name(word: str) -> str | None:
    return word.lstrip("-") if word.startswith("-") else None
