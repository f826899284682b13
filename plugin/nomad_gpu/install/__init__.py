"""Puts the plugin where an agent loads it, and takes it away again."""
