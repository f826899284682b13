"""Which task had which GPU when, as the tasks themselves record it."""

from collections import Counter
from itertools import product

_SHARES = "shares"  # in place of their groups, since shares of any groups may have one GPU


class Journal:
    def __init__(self, path, parents, gib):
        """`parents` has the physical GPU's UUID for the UUID of each GPU and MIG device, and `gib`
        has each GPU's size."""
        self.path, self.parents, self.gib = path, parents, gib
        self.placed = {}  # pairs of group name and device ID, by allocation
        path.touch()

    def script(self, seconds):
        """A task that notes when it takes its GPUs and when it leaves them. It is slow to stop."""
        note = f"$NOMAD_ALLOC_ID $NOMAD_GPU_UUIDS >> {self.path}"
        on_stop = f"trap 'kill $!; sleep 2; echo - {note}; exit 1' INT TERM"
        return f"{on_stop}; echo + {note}; sleep {seconds:.1f} & wait; echo - {note}"

    def note_placements(self, allocations):
        for allocation in allocations:
            (devices,) = allocation["AllocatedResources"]["Tasks"]["main"]["Devices"]
            self.placed[allocation["ID"]] = list(product([devices["Name"]], devices["DeviceIDs"]))

    def note_reboot(self):
        with self.path.open("a") as file:
            file.write("reboot - -\n")

    def check(self):
        """Asserts that no two tasks had a device at once, and that only a reboot cut any short.
        Returns how often each started.

        Lines are appended whole and in order.
        """
        running, starts, devices = Counter(), Counter(), {}
        for sign, allocation, uuids in map(str.split, self.path.read_text().splitlines()):
            if sign == "reboot":
                running.clear()
                continue
            # An agent that is killed as it starts a task starts it again, so they are counted.
            running[allocation] += 1 if sign == "+" else -1
            starts[allocation] += sign == "+"
            running = +running
            own = self._devices(allocation, uuids.split(","))
            assert devices.setdefault(allocation, own) == own  # a task's GPUs never change
            for other in running.keys() - {allocation}:
                clashes = [pair for pair in product(own, devices[other]) if self._clash(*pair)]
                assert not clashes, (allocation, other)
            shares = (key for each in running for group, key in devices[each] if group == _SHARES)
            assert not Counter(map(_uuid_in, shares)) - Counter(self.gib), allocation
        assert all(starts[allocation] > 1 for allocation in running), running
        return starts

    def _devices(self, allocation, uuids):
        """What was placed, with the GPUs that the task says it has for its slots or its share."""
        placed = self.placed[allocation]
        if placed[0][1].startswith("slot-"):
            assert len(set(uuids)) == len(placed)
            return {(placed[0][0], uuid) for uuid in uuids}
        if placed[0][1].startswith("share-"):
            (uuid,) = uuids
            return {(_SHARES, f"{uuid}::{allocation}/{key}") for _, key in placed}
        assert set(uuids) == {_uuid_in(device_id) for _, device_id in placed}
        return set(placed)

    def _clash(self, first, second):
        """Whether two tasks must not have these at once. Only replicas or shares may share."""
        (group, device_id), (other_group, other_id) = first, second
        uuid, other_uuid = _uuid_in(device_id), _uuid_in(other_id)
        if uuid != other_uuid:  # a GPU always gets the same MIG devices, which do not overlap
            return self.parents[uuid] == other_uuid or self.parents[other_uuid] == uuid
        return group != other_group or device_id == other_id or uuid in (device_id, other_id)


def _uuid_in(device_id):
    return device_id.partition("::")[0]
