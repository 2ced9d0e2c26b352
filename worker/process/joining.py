"""What a rank does before it has a gang: find the checkpoint, and an address at which other ranks can reach it."""

import os
import socket
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import psutil

from shardline.checkpoint.fingerprint import config_digest, files_stamp, weights_digest
from shardline.config.settings import Device, Settings
from shardline.contracts.worker import RankOptions
from shardline.errors import ConfigError
from shardline.models.families import spec_for, with_tower
from shardline.models.spec import ModelSpec
from shardline.system import ports
from shardline.system.process import installed_version
from shardline.v1.worker_pb2 import Model, Prepared
from shardline.worker.process.link import CoordinatorLink


@dataclass(frozen=True)
class Candidate:
    """A rank that is ready to join a gang."""

    folder: Path
    listener: socket.socket
    prepared: Prepared
    spec: ModelSpec

    def check_unchanged(self) -> None:
        """Call it after loading. A rank may have waited long for its gang since its checkpoint was accepted."""
        folder, stamp = self.folder, self.prepared.files_stamp
        if config_digest(folder) != self.prepared.config_digest or (stamp and files_stamp(folder) != stamp):
            raise ConfigError(f"The checkpoint in {folder} was modified while the worker was starting. Start again.")


def read_settings(options: RankOptions, model: Model) -> Settings:
    settings = Settings.from_coordinator(model.model, model.settings_json)
    return settings if options.device == "auto" else replace(settings, device=cast(Device, options.device))


def find_draft(link: CoordinatorLink, settings: Settings) -> Settings:
    """Returns settings that name the draft model, if there is one, by its folder on this machine."""
    if not ((speculation := settings.speculation) and speculation.model):
        return settings
    if not speculation.revision:
        if not Path(speculation.model, "config.json").exists():
            raise ConfigError(f"The draft model is the folder {speculation.model}, which this machine lacks. Mount it.")
        return settings
    folder = _fetch(link, speculation.model, speculation.revision, settings.load_format != "dummy")
    return replace(settings, speculative_config=settings.speculative_config | {"model": str(folder), "revision": None})


def prepare(link: CoordinatorLink, model: Model, settings: Settings, device_type: str) -> Candidate:
    has_weights = settings.load_format != "dummy"
    folder = _find_checkpoint(link, model, has_weights)
    spec = with_tower(spec_for(folder, settings), folder, settings)
    listener = _listen(link.options, settings.gang_size)
    host, port = listener.getsockname()[:2]
    prepared = Prepared(
        config_digest=config_digest(folder),
        files_stamp=files_stamp(folder) if has_weights else "",
        weights_digest=weights_digest(folder, spec.skipped) if has_weights else "",
        draft_digest=_draft_digest(settings, has_weights),
        rendezvous=ports.address(host, port),
        host=socket.gethostname(),
        kind=f"{device_type}, shardline {installed_version('shardline') or 'from source'}",
    )
    return Candidate(folder, listener, prepared, spec)


def _find_checkpoint(link: CoordinatorLink, model: Model, has_weights: bool) -> Path:
    if link.options.model_folder is not None:
        return Path(link.options.model_folder)
    if not model.commit:
        if not Path(model.model, "config.json").exists():
            if link.options.belongs_to_serve:
                raise ConfigError(f"The model's folder {model.model} is gone. Put it back, and start again.")
            raise ConfigError(
                f"The coordinator's model is the folder {model.model}, which this machine lacks. "
                "Mount it there, or pass --model FOLDER to `shardline worker`."
            )
        return Path(model.model)
    return _fetch(link, model.model, model.commit, has_weights)


def _fetch(link: CoordinatorLink, repo: str, commit: str, has_weights: bool) -> Path:
    from shardline.checkpoint import hub  # Only now: importing the Hub's client takes a third of a second.

    link.note(f"Fetching {repo}, unless it is cached.")
    source = hub.locate(repo, commit)
    source.download(weights=has_weights, tokenizer=False)
    return source.folder


def _draft_digest(settings: Settings, has_weights: bool) -> str:
    if not ((speculation := settings.speculation) and speculation.model):
        return ""
    folder = Path(speculation.model)
    return config_digest(folder) + (weights_digest(folder) if has_weights else "")


def _listen(options: RankOptions, gang_size: int) -> socket.socket:
    """The socket for the gang's store. It is bound here because torch would listen on every interface."""
    host = "127.0.0.1" if options.slots >= gang_size else options.advertise_address or _towards(options.coordinator)
    interfaces = psutil.net_if_addrs().items()
    interface = next((name for name, entries in interfaces if host in (entry.address for entry in entries)), None)
    if interface is None:
        raise ConfigError(f"{host} is not an address of this machine. Give one with --advertise-address.")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")  # Without the sign it is a prefix.
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)


def _towards(coordinator: str) -> str:
    """This machine's address on its route to the coordinator. Connecting a UDP socket sends nothing."""
    found = socket.getaddrinfo(ports.host_of(coordinator), int(coordinator.rsplit(":", 1)[1]), type=socket.SOCK_DGRAM)
    family, kind, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])
