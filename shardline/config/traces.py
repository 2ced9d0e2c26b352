"""Where traces go. As in vLLM, a flag gives the address, and OpenTelemetry's variables the rest."""

import os
from contextlib import suppress
from urllib.parse import urlsplit

from shardline.errors import ConfigError

_PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
_SCHEMES = {"grpc": ("", "grpc", "http", "https"), "http/protobuf": ("http", "https")}
_EXAMPLES = {"grpc": "grpc://collector:4317", "http/protobuf": "http://collector:4318/v1/traces"}


def traces_protocol(endpoint: str) -> str:
    """Unless a variable names it, the endpoint does: one for gRPC has no path."""
    for variable in _PROTOCOL_VARIABLES:
        if protocol := os.environ.get(variable, "").strip():
            if protocol not in _SCHEMES:
                raise ConfigError(f"{variable} is {protocol!r}; it must be grpc or http/protobuf.")
            return protocol
    return "http/protobuf" if _has_path(endpoint) else "grpc"


def check_traces_endpoint(endpoint: str) -> None:
    """The exporters take any text, and then fail for as long as the server runs."""
    protocol = traces_protocol(endpoint)
    with suppress(ValueError):
        url = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}")
        fits = url.scheme in _SCHEMES[protocol] and _has_path(endpoint) == (protocol != "grpc")
        if fits and url.hostname and url.port != 0:
            return
    raise ConfigError(
        f"With the protocol {protocol}, --otlp-traces-endpoint must look like {_EXAMPLES[protocol]}. "
        f"{_PROTOCOL_VARIABLES[0]} chooses grpc or http/protobuf."
    )


def _has_path(endpoint: str) -> bool:
    return "/" in endpoint.split("://")[-1].rstrip("/")
