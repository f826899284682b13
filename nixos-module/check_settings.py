"""Runs the plugin's parser over the JSON on standard input, while a NixOS system is built."""

import json
import sys

from nomad_gpu import settings
from nomad_gpu.errors import Error

try:
    settings.parse(json.load(sys.stdin))
except Error as error:
    sys.exit(f"services.nomad.nvidia.settings: {error}")
