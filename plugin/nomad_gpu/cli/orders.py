"""Sends the plugin a command that changes something."""

import sys
from pathlib import Path

from nomad_gpu.node import client
from nomad_gpu.node.client import Reply, Request

_TIMEOUT = 30.0  # longer than the plugin waits for the driver to close


def give(state_dir: Path, order: Request) -> Reply:
    reply = client.ask(state_dir, order, _TIMEOUT)
    if not reply.stored:
        print(
            f"warning: {state_dir} cannot be written, so a restart of the plugin will undo this",
            file=sys.stderr,
        )
    return reply


def show(reply: Reply) -> bool:
    """Prints the devices that an order concerned, and says whether all of them are healthy."""
    chosen = [device for device in reply.status.devices if device.uuid in reply.uuids]
    for device in chosen:
        print(
            device.uuid, "is healthy" if device.healthy else f"is still unhealthy: {device.reason}"
        )
        for why in device.degraded:
            print("  degraded:", why)
        for holder in device.holders or ():
            print(" ", holder.describe())
    return all(device.healthy for device in chosen)
