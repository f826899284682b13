"""What a token's policies let it do in one namespace."""

import re
from collections import defaultdict
from collections.abc import Iterable

from nomad_gpu.api.acl import AclPolicy


def capabilities(policies: Iterable[AclPolicy], namespace: str) -> set[str]:
    """Only the rules of the closest pattern count, and they add up. See Nomad's acl/acl.go."""
    granted = defaultdict[str, set[str]](set)
    for rules in (policy.rules for policy in policies if policy.rules):
        for rule in rules.namespaces or ():
            if re.fullmatch(".*".join(map(re.escape, rule.name.split("*"))), namespace):
                granted[rule.name].update(rule.capabilities or ())

    def closeness(pattern: str) -> tuple[bool, int]:
        return pattern == namespace, len(pattern.replace("*", ""))

    closest = granted[max(sorted(granted), key=closeness, default="")]
    return set() if "deny" in closest else closest
