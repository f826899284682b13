"""The commands that need only Nomad's HTTP API: `run`, `status`, `why` and `rescue`.

`run`, `reports`, `rescue` and `spare` make the requests. The other modules are rules, with no I/O.
"""
