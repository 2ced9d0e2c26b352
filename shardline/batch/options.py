"""What a job is asked to do, and the same as a command line."""

import json
from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import Any

from shardline.batch.sender import Server, base_url
from shardline.config.flags import flag_of
from shardline.config.settings import Settings
from shardline.errors import ConfigError

_SECRETS = ("api_key", "join_token")
_USED_WITH_ENDPOINT = ("api_key", "recovery_timeout", "log_format")
_LEAST_START_SECONDS = 60.0  # A busy node takes a while to start a process and import Ray.


@dataclass(frozen=True)
class Options:
    """Each field but the first is the flag of the same name."""

    settings: Settings
    max_tokens: int | None = None
    temperature: float | None = None
    endpoint: str | None = None
    concurrency: int | None = None
    placement_timeout: float | None = None

    def __post_init__(self) -> None:
        for name, least in (("max_tokens", 1), ("concurrency", 1), ("placement_timeout", 1)):
            if (value := getattr(self, name)) is not None and not value >= least:
                raise ConfigError(f"{flag_of(name)} is {value}; it must be at least {least}.")
        if self.temperature is not None and not 0 <= self.temperature <= 1000:
            raise ConfigError(f"--temperature is {self.temperature}; it must be from 0 to 1000.")
        for name in ("served_model_name", "api_key", "lora_modules", "lora_target_modules"):
            if isinstance(getattr(self.settings, name), str):
                raise ConfigError(f"{name} must be a list of strings.")
        if not all(key.isascii() and key.isprintable() for key in self.settings.api_key):
            raise ConfigError("The API key has characters that an HTTP header cannot carry.")
        if self.endpoint is not None:
            base_url(self.endpoint)
            if idle := settings_flags(self.settings, without=_USED_WITH_ENDPOINT):
                flag = idle[0].partition("=")[0]
                raise ConfigError(f"{flag} has no effect with --endpoint, whose server already runs. Leave it out.")

    @property
    def model_names(self) -> list[str]:
        return self.settings.model_names

    @property
    def request_defaults(self) -> dict[str, Any]:
        given = {"model": self.model_names[0], "max_tokens": self.max_tokens, "temperature": self.temperature}
        return {name: value for name, value in given.items() if value is not None}

    @property
    def rows_in_flight(self) -> int:
        """By default, twice a full batch for each replica, so that its queue is never empty."""
        return self.concurrency or 2 * self.settings.max_num_seqs * self.settings.data_parallel_size

    @property
    def start_seconds(self) -> float:
        """The deadline for an actor or a task to start, once Ray has room for it."""
        return max(self.placement_timeout or self.settings.recovery_timeout, _LEAST_START_SECONDS)

    def late(self, action: str) -> str:
        """The message for a missed `start_seconds`."""
        return (
            f"Ray did not {action} in {self.start_seconds:g} s. "
            "See `ray status` and raylet.out in Ray's logs, or raise --placement-timeout."
        )

    @property
    def shows_bar(self) -> bool:
        return self.settings.log_format == "text"

    def server(self, url: str | None = None, api_key: str | None = None) -> Server:
        """Where rows are sent: to `url`, which is the job's own server, or else to --endpoint."""
        if url is None:
            assert self.endpoint is not None
            url, api_key = base_url(self.endpoint), next(iter(self.settings.api_key), None)
        return Server(url, self.model_names[0], self.rows_in_flight, self.settings.recovery_timeout, api_key)

    def flags(self) -> list[str]:
        """The flags that give these options, but for the model and the secrets."""
        own = {name: value for name, value in vars(self).items() if name != "settings" and value is not None}
        return [f"{flag_of(name)}={value}" for name, value in own.items()] + settings_flags(self.settings)


def settings_flags(settings: Settings, without: Collection[str] = ()) -> list[str]:
    """The flags that give these settings, but for the model and the secrets, which `ps` would show to anybody."""
    defaults, flags = Settings(settings.model), []
    for name in (field.name for field in fields(settings)):
        value = getattr(settings, name)
        if value == getattr(defaults, name) or name in _SECRETS or name in without:
            continue
        if isinstance(value, bool):
            flags.append(flag_of(name if value else f"no_{name}"))
        else:
            values = value if isinstance(value, list) else [json.dumps(value) if isinstance(value, dict) else value]
            flags += [f"{flag_of(name)}={each}" for each in values]
    return flags
