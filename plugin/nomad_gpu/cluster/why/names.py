"""Lists names for people, and finds the name that a misspelt one was meant to be."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches

from nomad_gpu.api.models import NodeDeviceGroup
from nomad_gpu.cluster.shares import is_share_group

_MAX_NAMES = 8


def name_some(names: Iterable[str]) -> str:
    """The first few distinct names in order, and how many more there are."""
    distinct = sorted(set(names))
    more = f" and {len(distinct) - _MAX_NAMES} more" if len(distinct) > _MAX_NAMES else ""
    return ", ".join(distinct[:_MAX_NAMES]) + more


def nearest(word: str, known: Iterable[str]) -> str | None:
    """The shortest known name that has every part of `word`, or else the most similar one.

    Letter case is ignored, and parts are split at spaces and slashes.
    """
    by_lower_case, word = {name.lower(): name for name in sorted(known)}, word.lower()
    parts = word.replace("/", " ").split()
    containing = [name for name in by_lower_case if all(part in name for part in parts)]
    closest = sorted(containing, key=len) or get_close_matches(word, by_lower_case, 1, 0.5)
    return by_lower_case[closest[0]] if closest else None


def nearest_device(name: str, groups: Collection[NodeDeviceGroup]) -> str | None:
    """The nearest name that a `device` block can have for one of these groups."""
    for share_type in {lasting_name(group) for group in groups if is_share_group(group)}:
        if name.startswith(f"{share_type}/"):
            return share_type
    types = {"/".join(group.key[:2]) for group in groups}
    full_names = set(map(lasting_name, groups))
    return nearest(name, types | full_names) or nearest(name.rpartition("/")[2], full_names)


def lasting_name(group: NodeDeviceGroup) -> str:
    """Share groups come and go, so a job can name only their type."""
    return "/".join(group.key[:2] if is_share_group(group) else group.key)
