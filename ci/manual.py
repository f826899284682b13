"""Writes the parts of the manual that follow from the code. `make docs` runs it.

Each part stands between `<!-- generated: NAME -->` and `<!-- end -->` on its page.
"""

import json
import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from nomad_gpu import settings
from nomad_gpu.health import reasons, xids
from nomad_gpu.health.reasons import Effect, Reason

DOCS = Path(__file__).parents[1] / "docs"

# Words for the blanks that a real message fills in. Any other blank is shown as its name.
_BLANKS = {
    "action": "N",
    "call": "an NVML call",
    "directory": "`state_dir`",
    "driver": "another driver",
    "expected": "M",
    "failed": "hung or crashed",
    "holder": "an allocation",
    "library": "the NVML library",
    "number": "N",
    "problems": "a problem",
    "remedy": "do what the message says",
    "up": "N",
    "xid": "Xid N",
}
# A real message follows a GPU's name, and has its details. These would be unclear without those.
_TEXTS = {
    reasons.NOT_BY_THE_GIB.code: (
        "the GPU cannot serve shares, because it is in MIG mode or has no memory of its own"
    ),
    reasons.STILL_HELD.code: "an earlier allocation still has the device that a new task was given",
    reasons.XID.code: "the driver reported one of the fatal [Xids](#xids)",
    reasons.MISSED_XID.code: "a fatal Xid came while the plugin was down or released",
    reasons.JOB_XID.code: "Xid 109 came while a job held the GPU, and that job likely caused it",
    reasons.AMBIGUOUS_XID.code: "a fatal Xid came from one of several GPUs of one PCI device",
    reasons.VERSION_MISMATCH.code: "the driver's library and its kernel module differ in version",
    reasons.EXEC_DEVICES_WRONG.code: (
        "an [`exec` task](jobs.md#the-exec-driver) has lost its device nodes, or has another GPU's"
    ),
}
_REMEDIES = {
    reasons.MISSED_XID.code: "reset the GPU if nobody has, and run `nomad-gpu reset-health`",
    reasons.VERSION_MISMATCH.code: "reboot, or go back to the earlier driver",
    reasons.RESET_REQUIRED.code: "reset the GPU",
    reasons.BY_THE_GIB.code: "it returns within 30 s after its last share has ended",
    reasons.GONE.code: "run the job on a device that exists",
    reasons.ALL_IGNORED.code: "take the GPUs that Nomad should use out of that list",
    reasons.MAYBE_IGNORED.code: "name the GPUs in that list by UUID",
    reasons.DENIED.code: "allow its device node, or put the GPU in ignored_gpu_ids",
    reasons.EXEC_DEVICES_WRONG.code: "run `nomad alloc stop` on that task's allocation",
    reasons.STILL_HELD.code: (
        "wait for it to stop. If Nomad no longer has it, "
        "[end its hold](operating.md#when-the-plugin-cannot-tell-who-holds-a-gpu)"
    ),
    reasons.NVLINKS_DOWN.code: (
        "reset the GPU when it is free. If you removed a bridge, run `nomad-gpu reset-health --all`"
    ),
}
# Where the manual can say more than a setting's own description, by a link or by its terms.
_MEANINGS = {
    "cuda_visible_devices": (
        "`true` sets `CUDA_VISIBLE_DEVICES` to each task's UUIDs, and `false` never sets it. "
        "By default, [only tasks outside containers get it](jobs.md#what-a-task-gets)."
    ),
    "replicas": "How many tasks may use one GPU at once, with no memory limit.",
    "shared_type": (
        'Device type of replicas. Any but `"gpu"` keeps jobs that ask for `nvidia/gpu` off them.'
    ),
    "memory_on_demand": "Whether idle GPUs also [serve shares](scheduling.md#sharing-a-gpu).",
}


def _table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    first, *others = (f"| {' | '.join(row)} |" for row in (header, *rows))
    return "\n".join([first, "|" + "---|" * len(header), *others])


def _sentence(template: str) -> str:
    text = re.sub(r" \((error )?\{\w+\}\)|: \{\w+\}$", "", template)  # details that can be left out
    text = re.sub(r"\{(\w+)\}", lambda blank: _BLANKS.get(blank[1], blank[1].upper()), text)
    text = re.sub("^it returns", "the GPU returns", re.sub("^its ", "the GPU's ", text))
    text = re.sub(r"(?<![`\w])[a-z]+(_[a-z]+)+\b", r"`\g<0>`", text)  # the names of settings
    is_a_name = "." in text.split()[0]
    return f"{text if is_a_name else text[0].upper() + text[1:]}."


def _reason_row(reason: Reason) -> tuple[str, ...]:
    return (
        f"`{reason.code}`" + ("" if reason.handling.ignorable else " \\*"),
        _sentence(_TEXTS.get(reason.code, reason.what)),
        _sentence(_REMEDIES.get(reason.code, reason.remedy)),
    )


def _reasons(effect: Effect) -> str:
    rows = [reason for _, reason in sorted(reasons.TABLE.items()) if reason.effect == effect]
    return _table(("Code", "What is wrong", "Remedy"), map(_reason_row, rows))


def _settings() -> str:
    def row(name: str, declaration: settings.Declaration) -> tuple[str, ...]:
        meaning = _MEANINGS.get(name, declaration.description)
        others = [f'`"{word}"`' for word in declaration.choices[1:] if f'"{word}"' not in meaning]
        if others:
            meaning += f" Other values: {', '.join(others)}."
        if declaration.range and declaration.type == "number":
            meaning += " It may be from {} to {}.".format(*declaration.range)
        return f"`{name}`", f"`{json.dumps(declaration.default)}`", meaning

    rows = (row(*entry) for entry in settings.DECLARATIONS.items())
    return _table(("Setting", "Default", "Meaning"), rows)


PARTS: dict[str, Callable[[], str]] = {
    "fatal-reasons": partial(_reasons, Effect.FATAL),
    "unhealthy-reasons": partial(_reasons, Effect.UNHEALTHY),
    "degraded-reasons": partial(_reasons, Effect.DEGRADED),
    "xids": lambda: ", ".join(map(str, sorted(xids.FATAL))),
    "settings": _settings,
}


def regenerate(page: str) -> str:
    """The text of a page, with each of its generated parts as the code has it now."""
    return re.sub(
        r"(?s)(<!-- generated: ([\w-]+) -->\n).*?(<!-- end -->)",
        lambda part: f"{part[1]}\n{PARTS[part[2]]()}\n\n{part[3]}",
        page,
    )


def main() -> None:
    for path in DOCS.glob("*.md"):
        path.write_text(regenerate(path.read_text()))


if __name__ == "__main__":
    main()
