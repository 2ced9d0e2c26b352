"""Reading certificates and keys, and checking them before gRPC does: its errors name no cause."""

import base64
import os
import re
import ssl
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from shardline.errors import ConfigError
from shardline.system.files import read_text

_BLOCK = re.compile(r"-----BEGIN ([A-Z0-9 ]+)-----.*?-----END \1-----", re.DOTALL)
# The DER identifiers of RSA, P-256 and P-384. With any other kind of key, gRPC fails to start or to shake hands.
_KEY_KINDS = tuple(map(bytes.fromhex, ("06092a864886f70d010101", "06082a8648ce3d030107", "06052b81040022")))


@dataclass(frozen=True)
class KeyPair:
    certificate: bytes  # The chain, this side's own first.
    key: bytes = field(repr=False)

    def server_context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        # OpenSSL loads only files. Where it can be, this one is in memory, so that the key is never on a disk.
        with open(os.memfd_create("pem"), "w+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile() as file:
            file.write(self.certificate + self.key)
            file.flush()
            context.load_cert_chain(f"/dev/fd/{file.fileno()}")
        return context


def read_pem(path: str | os.PathLike[str], flag: str) -> bytes:
    """A file's PEM blocks, however an editor saved them. `flag` is for errors, which never quote the file."""
    if "-----BEGIN" in str(path):
        raise ConfigError(f"{flag} takes the path of a PEM file, not its contents.")
    file = Path(os.path.expanduser(path))
    not_pem = f"{flag} is {file}, which is not PEM: it must have a block from '-----BEGIN' to '-----END'."
    try:
        blocks = [block[0] for block in _BLOCK.finditer(read_text(file))]
    except ConfigError as error:
        is_binary = isinstance(error.__cause__, UnicodeDecodeError)
        raise ConfigError(f"{not_pem} Convert it with openssl." if is_binary else f"{flag}: {error}") from error
    if not blocks:
        raise ConfigError(not_pem)
    lines = (line.strip() for block in blocks for line in block.splitlines())
    return "".join(f"{line}\n" for line in lines if line).encode()


def read_certificates(path: str | os.PathLike[str], flag: str) -> bytes:
    """A chain, or the authorities to trust."""
    certificates = _blocks(read_pem(path, flag), "CERTIFICATE")
    if not certificates:
        raise ConfigError(f"{flag} is {path}, which holds no certificate.")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=certificates.decode())
    except (ssl.SSLError, TypeError) as error:  # TypeError is for text that is not ASCII.
        raise ConfigError(f"{flag} is {path}, which holds a damaged certificate. Copy it again.") from error
    return certificates


def read_key_pair(certfile: str, keyfile: str | None, cert_flag: str, key_flag: str) -> KeyPair:
    """A certificate and the key that matches it. With no `keyfile`, the key is in `certfile`."""
    certificate = read_certificates(certfile, cert_flag)
    path, flag = (keyfile, key_flag) if keyfile else (certfile, cert_flag)
    pair = KeyPair(certificate, _blocks(read_pem(path, flag), "PRIVATE KEY"))
    if not pair.key:
        raise ConfigError(f"{flag} is {path}, which holds no private key. Give the key's file with {key_flag}.")
    if re.search(rb"BEGIN ENCRYPTED|,ENCRYPTED", pair.key):  # OpenSSL would wait for a password on the terminal.
        raise ConfigError(f"The key in {path} has a password. Remove it with `openssl pkey -in OLD -out NEW`.")
    try:
        pair.server_context()
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise ConfigError(
                f"The key in {path} does not match the first certificate in {certfile}. "
                f"Check that {cert_flag} and {key_flag} are a pair."
            ) from error
        problem = error.reason.replace("_", " ").lower() if error.reason else "the key is damaged"
        raise ConfigError(f"Cannot use {certfile} with the key in {path}: {problem}.") from error
    header, *body, _ = pair.key.splitlines()
    if b"RSA" not in header and not any(kind in base64.b64decode(b"".join(body)) for kind in _KEY_KINDS):
        raise ConfigError(f"gRPC cannot use the kind of key in {path}. Use RSA, or ECDSA on P-256 or P-384.")
    return pair


def _blocks(pem: bytes, kind: str) -> bytes:
    return "".join(f"{block[0]}\n" for block in _BLOCK.finditer(pem.decode()) if block[1].endswith(kind)).encode()
