"""Nomad's side: the handshake, the gRPC services and the wire format."""
