"""What coordinators, supervisors and ranks agree on besides the messages of worker.proto."""

import json
import os
from dataclasses import asdict, dataclass, field
from typing import Literal, Self

from shardline.errors import ConfigError
from shardline.system.tls import read_certificates, read_key_pair

PROTOCOL = 10
PROTOCOL_HEADER = "shardline-protocol"
TOKEN_HEADER = "shardline-join-token-bin"  # Binary, so that any text will do.
HEARTBEAT_SECONDS = 0.5
HANG_UP_SECONDS = 15.0  # How long `shardline worker` waits for a coordinator that is paused or out of reach.
PROFILING_SECONDS = 120.0  # What starting a profiler and writing its trace may add to any deadline.
CHANNEL_OPTIONS: tuple[tuple[str, int | str], ...] = (  # For every channel to a coordinator's worker port.
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),  # Or a coordinator that has come back would wait out gRPC's backoff.
)

_OPTIONS_VARIABLE = "SHARDLINE_RANK_OPTIONS"

# What a rank tells its supervisor. running: it has imported torch. holding: its weights are loaded.
# refused: it must not be started again.
Event = Literal["note", "running", "holding", "refused"]


@dataclass(frozen=True)
class RankOptions:
    """What a supervisor gives each of its ranks: in the environment, where other users cannot read the token."""

    coordinator: str
    supervisor: str
    slots: int
    join_token: str = field(default="", repr=False)
    name: str = ""
    label: str = ""
    model_folder: str | None = None
    device: str = "auto"
    advertise_address: str | None = None
    grace_seconds: float = 0
    mtls_files: tuple[str | None, ...] = (None, None, None)
    mtls_server_name: str | None = None
    events_fd: int = -1

    @property
    def belongs_to_serve(self) -> bool:
        """Its supervisor is its coordinator. Every `shardline worker` has a name."""
        return not self.name

    def to_environment(self) -> dict[str, str]:
        return {_OPTIONS_VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def from_environment(cls) -> Self:
        return cls(**json.loads(os.environ.pop(_OPTIONS_VARIABLE)))


@dataclass(frozen=True)
class MutualTls:
    certificate: bytes
    key: bytes = field(repr=False)
    authority: bytes


def read_mutual_tls(certfile: str | None, keyfile: str | None, ca_certs: str | None) -> MutualTls | None:
    if certfile is None and keyfile is None and ca_certs is None:
        return None
    if certfile is None or keyfile is None or ca_certs is None:
        raise ConfigError("Mutual TLS needs all of --mtls-certfile, --mtls-keyfile and --mtls-ca-certs.")
    pair = read_key_pair(certfile, keyfile, "--mtls-certfile", "--mtls-keyfile")
    return MutualTls(pair.certificate, pair.key, read_certificates(ca_certs, "--mtls-ca-certs"))


def keepalive_options(interval: float, timeout: float) -> list[tuple[str, int]]:
    """gRPC's own threads end a stream whose ping goes unanswered for `timeout` seconds, however busy Python is."""
    times = {"keepalive_time": interval, "keepalive_timeout": timeout, "http2.ping_timeout": timeout}
    options = [(f"grpc.{name}_ms", int(min(seconds, 86400) * 1000)) for name, seconds in times.items()]
    return [*options, ("grpc.http2.max_pings_without_data", 0)]
