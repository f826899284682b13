"""A made-up node that lists its GPUs as the plugin does with `memory_on_demand`.

The test says which GPU each share gets. tests/cluster/test_pool.py also has the real plugin.
"""

from itertools import count
from uuid import uuid4

from tests.support import made_up_nodes as made

MODEL, GIB = "NVIDIA A100", 39
ATTRIBUTES = {
    "model": {"String": MODEL},
    "memory": {"Int": 40960, "Unit": "MiB"},
    "healthy_count": {"Int": 1},
}


def without_pool(name, gpus, by_the_gib=0):
    """A node whose plugin lacks the setting. `by_the_gib` more GPUs are in `memory_gpu_ids`."""
    groups = [made.device_group(MODEL, gpus)] if gpus else []
    groups += (made.device_group(f"{MODEL} {n}", GIB, kind="gpu-memory") for n in range(by_the_gib))
    return made.node(name, *(group | {"Attributes": ATTRIBUTES} for group in groups))


class PoolNode:
    def __init__(self, server, name, gpus, *, slots=False):
        self.server, self.node, self.slots = server, made.node(name), slots
        self.uuids = sorted(f"GPU-{uuid4()}" for _ in range(gpus))
        self.faults = {}  # a code, by the GPU's index
        self.returning = set()  # the indexes of GPUs whose last share has just ended
        self._gpu_of = {}  # by a share's job ID: its GPU's index, or None if it waits
        self.relist()

    def run(self, job_id, block, gpu=None, *, relist=True, group=None, **more):
        """Places a job here, and starts it unless it is a share that gets no `gpu`."""
        job = made.job(job_id, made.group(made.task(block), **group or {}), **more)
        others = [node for node in self.server.nodes.values() if node is not self.node]
        self._set_eligibility(others, "ineligible")
        (allocation,) = self.server.run(job)
        self._set_eligibility(others, "eligible")
        self._gpu_of[job_id] = gpu
        if gpu is not None or block["Name"] == "nvidia/gpu":
            self.server.report([allocation], "running")
        if relist:
            self.relist()
        return allocation

    def relist(self):
        here = [each for each in self.server.live() if each["NodeID"] == self.node["ID"]]
        held = {key: each["JobID"] for each in here for key in made.device_ids(each)}
        shares = {key: self._gpu_of[job] for key, job in held.items() if key.startswith("share-")}
        serving = set(shares.values()) - {None}
        whole = [self._whole(n, n in serving | self.returning) for n in range(len(self.uuids))]
        has_idle = any(each["Healthy"] and each["ID"] not in held for each in whole)

        groups = {}
        for key, gpu in shares.items():
            groups.setdefault(key.partition("::")[0], []).append(self._share(key, gpu))
        unused = (f"share-{number}" for number in count() if f"share-{number}" not in groups)
        for gpu in serving:
            name, room = next(unused), GIB - list(shares.values()).count(gpu)
            groups[name] = [self._share(f"{name}::{n}", gpu) for n in range(room)]
            if room < GIB:
                groups[name].append(_instance(f"{name}::{room}", ["not-offered"], self.uuids[gpu]))
        spare, codes = next(unused), [] if has_idle else ["no-idle-gpu"]
        groups[spare] = [_instance(f"{spare}::{n}", codes) for n in range(GIB)]

        self.node["NodeResources"]["Devices"] = [
            _group("gpu", MODEL, whole),
            *(
                _group(
                    "gpu-memory",
                    f"{MODEL} {name}",
                    ids,
                    spare={"Bool": name == spare},
                    gib={"Int": GIB},
                )
                for name, ids in groups.items()
            ),
        ]
        self.server.register(self.node)

    def _whole(self, gpu, serves_shares):
        codes = self._codes(gpu) + ["by-the-gib"] * serves_shares
        if self.slots:
            return _instance(f"slot-{gpu}", codes, self.uuids[gpu] if codes else None)
        return _instance(self.uuids[gpu], codes) | {"Locality": {"PciBusID": f"0000:0{gpu}:00.0"}}

    def _share(self, device_id, gpu):
        if gpu is None:
            return _instance(device_id, ["waiting-for-gpu"]) | {"Healthy": True}
        return _instance(device_id, self._codes(gpu), self.uuids[gpu])

    def _codes(self, gpu):
        return [self.faults[gpu]] if gpu in self.faults else []

    def _set_eligibility(self, nodes, value):
        for node in nodes:
            self.server.api(f"node/{node['ID']}/eligibility", "POST", {"Eligibility": value})


def _instance(device_id, codes, uuid=None):
    description = (f"{uuid}: " if uuid else "") + (f"see [{','.join(codes)}]" if codes else "")
    return {"ID": device_id, "Healthy": not codes, "HealthDescription": description}


def _group(kind, name, instances, **attributes):
    group = {"Vendor": "nvidia", "Type": kind, "Name": name, "Instances": instances}
    return group | {"Attributes": ATTRIBUTES | attributes}
