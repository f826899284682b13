"""What it takes to come from HashiCorp's plugin, and to go back to it.

That plugin offers every GPU and MIG device as `nvidia/gpu/MODEL` under its UUID, does not look at
who holds one, and stops the agent if its block has a setting that it does not know.
"""

import json
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from nomad_gpu.agent.config import AgentConfig
from nomad_gpu.errors import Error
from nomad_gpu.install import edits, running_jobs
from nomad_gpu.install.plan import InstallPlan
from nomad_gpu.install.steps import CreateFile, ReplaceFile, WriteBackup, numbered
from nomad_gpu.node import store
from nomad_gpu.pool.holds import Hold, holders, is_like_hashicorps
from nomad_gpu.pool.listings import GPU_TYPE, Listing
from nomad_gpu.pool.stored import StoredLedger
from nomad_gpu.settings import Settings

_ITS_SETTINGS = ("enabled", "ignored_gpu_ids", "fingerprint_period")
_DRAIN = "`nomad node drain -enable -no-deadline -self`"


def keep_mig_type(plan: InstallPlan, file: Path, label: str) -> None:
    """Adds the setting under which the jobs for this node's MIG devices stay as they are."""
    _edit(plan, file, lambda text: edits.set_setting(text, label, "mig_type", GPU_TYPE))
    plan.notes.append(
        f"{file} gets mig_type = \"{GPU_TYPE}\", because HashiCorp's plugin offered this node's "
        'MIG devices as "nvidia/gpu", and jobs may ask for them so. A job for a whole GPU can then '
        'get one too. To end that, remove the setting, and have MIG jobs ask for "nvidia/gpu-mig".'
    )


def remove_our_settings(plan: InstallPlan, config: AgentConfig, label: str) -> None:
    """Leaves in the block only what HashiCorp's plugin takes, and keeps a copy of the file."""
    # In every file, since an earlier block comes back into force if a later one is left empty.
    # A link to /dev/null, which masks a file, has no block.
    for file in dict.fromkeys(map(Path, filter(os.path.isfile, config.files))):
        before = _text_after(plan, file)
        with edits.naming(file):
            written = edits.get_settings(before, label)
        if not (values := {key: written[key] for key in written if key not in _ITS_SETTINGS}):
            continue
        words = ", ".join(f"{key} = {json.dumps(value)}" for key, value in values.items())
        note = f"HashiCorp's plugin would stop the agent over {words}, so {file} loses that."
        if values != {"mig_type": GPU_TYPE}:
            copy = Path(f"{file}.with-nomad-gpu")
            copy = numbered(copy) if os.path.lexists(copy) else copy
            plan.steps.insert(0, WriteBackup(copy, before, file))
            note += f" {copy} is a copy that has it."
        for key in values:
            _edit(plan, file, partial(edits.set_setting, label=label, key=key, value=None))
        plan.notes.append(note)


def require_no_renamed_hold(plan: InstallPlan, config: AgentConfig, settings: Settings) -> None:
    """Raises Error while a GPU is held under a group or ID that HashiCorp's plugin lacks, since
    Nomad would then take that GPU for a free one."""
    ledger = StoredLedger()
    with suppress(OSError, ValueError):
        ledger = store.read(settings.state_dir, store.LEDGER)
    regrouped = bool(settings.group_name) or settings.group_by == "island"

    def is_renamed(each: Hold | Listing) -> bool:
        return regrouped or not is_like_hashicorps(each)

    holds: Collection[Hold] | None = None
    with suppress(Error):
        holds = running_jobs.live_holds(config)
    # A task that has not begun cannot have the GPU, and may be one that the client has rejected.
    renamed = (hold for hold in holds or () if hold.begun and is_renamed(hold))
    if names := [str(each) for each in holders(renamed) if each.alloc_id not in ledger.forgotten]:
        raise Error(
            f"GPUs are held under names that HashiCorp's plugin does not have, by "
            f"{'; '.join(names)}. Nomad would take them for free ones",
            f"wait for those to end, or drain the node with {_DRAIN}",
        )
    by_the_gib = settings.memory_gpu_ids or settings.memory_on_demand
    may_rename = settings.replicas > 1 or by_the_gib or regrouped
    if holds is None or may_rename or any(map(is_renamed, ledger.listed)):
        plan.notes.append(
            f"Drain the node before the restart, with {_DRAIN}: its GPUs may have other names "
            "than under HashiCorp's plugin, so Nomad would take a busy one for a free one. "
            "Afterwards, run `nomad node drain -disable -self`."
        )


def _last_write(plan: InstallPlan, file: Path) -> CreateFile | ReplaceFile | None:
    writes = (step for step in reversed(plan.steps) if isinstance(step, CreateFile | ReplaceFile))
    return next((step for step in writes if step.path == file), None)


def _text_after(plan: InstallPlan, file: Path) -> str:
    write = _last_write(plan, file)
    return write.text if write else edits.read(file)


def _edit(plan: InstallPlan, file: Path, change: Callable[[str], str]) -> None:
    """Changes the text that the file has after the plan's steps."""
    before = _text_after(plan, file)
    with edits.naming(file):
        text = change(before)
    if write := _last_write(plan, file):
        plan.steps[plan.steps.index(write)] = replace(write, text=text)
    else:
        plan.steps.append(ReplaceFile(file, text))
