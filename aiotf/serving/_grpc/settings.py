"""How a process offers gRPC. This file does not import grpcio, so the command line can use it without the extra."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from aiotf.serving._catalog.config_files import Tls


@dataclass(frozen=True)
class GrpcSettings:
    # Each is HOST:PORT or unix:PATH.
    addresses: tuple[str, ...]
    # grpcio cannot be handed a socket, so each worker process binds the port itself, with SO_REUSEPORT.
    shares_port: bool = False
    tls: Tls | None = None
    channel_arguments: Mapping[str, int | str] = field(default_factory=dict)
    # Seconds that a call gets even if its model's `timeout`, which then holds for REST alone, is shorter.
    least_timeout: float = 0.0
    # Whether outputs go in `tensor_content`, and not in the repeated field for their type.
    writes_tensor_content: bool = False
