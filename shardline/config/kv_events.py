"""What --kv-events-config asks for."""

import json
import re
from dataclasses import dataclass
from typing import Any

from shardline.errors import ConfigError

KV_EVENTS_EXAMPLE = '{"enable_kv_cache_events": true, "endpoint": "tcp://*:5556", "topic": "kv@IP:PORT@MODEL"}'
_ENDPOINT = re.compile(r"tcp://(\*|[\w.-]+|\[[\da-fA-F:]+\]):(?P<port>\d{1,5})|ipc://.+")
_KINDS = {bool: "true or false", int: "a whole number from 1 to 1,000,000", str: "a string"}


@dataclass(frozen=True)
class KvEvents:
    """The names are vLLM's, but for the last."""

    enable_kv_cache_events: bool = False
    publisher: str = "zmq"
    endpoint: str = "tcp://*:5557"
    replay_endpoint: str = ""
    topic: str = ""
    buffer_steps: int = 10_000  # The batches kept for replay.
    hwm: int = 10_000  # The batches that wait for a slow subscriber, which misses any more.
    max_queue_size: int = 1  # Unused: events wait in no queue.
    publish_keyed_tokens: bool = False  # Whether the tokens of requests with an API key are published too.


def parse_kv_events(config: dict[str, Any]) -> KvEvents | None:
    given, defaults = {key: value for key, value in config.items() if value is not None}, vars(KvEvents())
    for key, value in given.items():
        if key not in defaults:
            raise ConfigError(f"--kv-events-config has {json.dumps(key)}. Keep only {', '.join(defaults)}.")
        kind = type(defaults[key])
        if type(value) is not kind or (kind is int and not 1 <= value <= 10**6):
            raise _wrong(key, value, _KINDS[kind])
        if key.endswith("endpoint") and not ((url := _ENDPOINT.fullmatch(value)) and 0 < int(url["port"] or 1) < 2**16):
            raise _wrong(key, value, "tcp://*:PORT, tcp://HOST:PORT or ipc://PATH")
    events = KvEvents(**given)
    if events.publisher not in ("zmq", "null"):
        raise _wrong("publisher", events.publisher, "zmq or null")
    if given and "enable_kv_cache_events" not in given:
        raise ConfigError(f"--kv-events-config lacks enable_kv_cache_events, as in '{KV_EVENTS_EXAMPLE}'.")
    return events if events.enable_kv_cache_events and events.publisher == "zmq" else None


def _wrong(key: str, value: object, wanted: str) -> ConfigError:
    return ConfigError(f"In --kv-events-config, {key} is {json.dumps(value)}; it must be {wanted}.")
