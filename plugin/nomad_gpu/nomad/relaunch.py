"""The answer to a bug. Nomad gives up on a plugin whose stream fails, but not on one that dies."""

import asyncio
import logging
import os
from typing import NoReturn

# Nomad relaunches at once and without limit, so the pause has to be ours.
_PAUSE_SECONDS = 5.0

log = logging.getLogger(__name__)


async def start_over() -> NoReturn:
    log.exception("internal error; exiting so that Nomad starts a fresh plugin. Please report it")
    await asyncio.sleep(_PAUSE_SECONDS)
    os._exit(1)
