"""The whole cluster, through Nomad's HTTP API. Only `api` and `rescuer` do any I/O."""
