"""A throwaway authority, and certificates that it signs, made by openssl."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

_NEW_KEY = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1")


@dataclass(frozen=True)
class Certificate:
    authority: str
    certfile: str
    keyfile: str


def openssl(*arguments: object) -> None:
    subprocess.run(["openssl", *map(str, arguments)], check=True, capture_output=True)


def issue(folder: Path, name: str = "server", new_key: tuple[str, ...] = _NEW_KEY) -> Certificate:
    """A certificate for localhost and 127.0.0.1. Those in one folder have one authority."""
    authority, authority_key = folder / "ca.pem", folder / "ca.key"
    request = ("req", "-x509", "-nodes", "-days", 2)
    if not authority.exists():
        usage = ("-addext", "keyUsage=critical,keyCertSign")
        openssl(*request, *_NEW_KEY, *usage, "-subj", "/CN=Test CA", "-out", authority, "-keyout", authority_key)
    made = Certificate(str(authority), str(folder / f"{name}.pem"), str(folder / f"{name}.key"))
    openssl(
        *(*request, *new_key, "-subj", f"/CN={name}", "-CA", authority, "-CAkey", authority_key),
        *("-addext", "subjectAltName=DNS:localhost,IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"),
        *("-out", made.certfile, "-keyout", made.keyfile),
    )
    return made
