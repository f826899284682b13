"""Simulated GPU machines and a throw-away Nomad. The plugin never imports this package."""
