"""`shardline worker`."""

import contextlib
import ipaddress
import math
import os
import secrets
import signal
import socket
from pathlib import Path
from typing import Annotated

from shardline.config.flags import Flag
from shardline.config.settings import Device, JoinToken, LogFormat, MtlsCaCerts, MtlsCertfile, MtlsKeyfile
from shardline.config.values import parse_address
from shardline.errors import ConfigError
from shardline.system.logs import configure_logging


def worker(
    coordinator: Annotated[str, Flag("The coordinator's worker port.", metavar="HOST:PORT")],
    ranks: Annotated[int | None, Flag("How many ranks to run. By default one a GPU, or one.", least=1)] = None,
    gang: Annotated[str, Flag("Form a gang only with workers that give the same name.")] = "",
    name: Annotated[str, Flag("This worker's name in logs. By default the host's.")] = "",
    model: Annotated[Path | None, Flag("The model's folder here, if not the coordinator's.")] = None,
    device: Annotated[Device, Flag("auto follows the coordinator's --device.")] = "auto",
    advertise_address: Annotated[
        str | None, Flag("This host's IP for the gang's others. By default the one towards --coordinator.")
    ] = None,
    grace_period: Annotated[float, Flag("Seconds to keep the weights without a coordinator.")] = 120,
    join_token: JoinToken = "",
    mtls_certfile: MtlsCertfile = None,
    mtls_keyfile: MtlsKeyfile = None,
    mtls_ca_certs: MtlsCaCerts = None,
    mtls_server_name: Annotated[
        str | None, Flag("The name in the coordinator's certificate. By default --coordinator's host.")
    ] = None,
    ready_file: Annotated[Path | None, Flag("Exists while all ranks hold their weights.")] = None,
    alive_file: Annotated[Path | None, Flag("Is touched every second.")] = None,
    log_format: LogFormat = "text",
) -> None:
    """Lend this machine's GPUs to a `shardline coordinator`, which may start before or after."""
    configure_logging(log_format)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Until the event loop takes over: a quiet exit.
    if not 0 <= grace_period < math.inf:
        raise ConfigError(f"--grace-period is {grace_period}; it must be 0 or more seconds.")
    if model is not None and not (model := Path(os.path.expanduser(model)).absolute()).joinpath("config.json").exists():
        raise ConfigError(f"--model is {model}, which has no config.json. Give the folder that holds it.")
    with contextlib.suppress(KeyboardInterrupt):
        from shardline.contracts.worker import RankOptions, read_mutual_tls
        from shardline.system.gpus import find_gpus
        from shardline.worker.process.host import run

        read_mutual_tls(mtls_certfile, mtls_keyfile, mtls_ca_certs)
        options = RankOptions(
            coordinator=parse_address("--coordinator", coordinator),
            supervisor=secrets.token_hex(8),
            slots=ranks or (device != "cpu" and len(find_gpus())) or 1,
            join_token=join_token,
            name=name or socket.gethostname(),
            label=gang,
            model_folder=None if model is None else str(model),
            device=device,
            advertise_address=None if advertise_address is None else _parse_ip(advertise_address),
            grace_seconds=grace_period,
            mtls_files=(mtls_certfile, mtls_keyfile, mtls_ca_certs),
            mtls_server_name=mtls_server_name,
        )
        run(options, ready_file, alive_file)


def _parse_ip(text: str) -> str:
    try:
        return str(ipaddress.ip_address(text.strip().strip("[]")))
    except ValueError:
        raise ConfigError(f"--advertise-address is '{text}'; it must be an IP address, such as 10.0.0.2.") from None
