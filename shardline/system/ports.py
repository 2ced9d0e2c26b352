"""Addresses, and taking a TCP port with errors that name the flag to change."""

import errno
import ipaddress
import socket

from shardline.errors import ConfigError


def listen(host: str, port: int, flag: str, host_flag: str = "--host") -> socket.socket:
    """A listening socket. Raises ConfigError."""
    bad_host = f"{host_flag} is {host!r}, which is not an address of this machine. Try 127.0.0.1 or 0.0.0.0."
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        # A name such as localhost has an address in each family, and more clients try IPv4.
        family, *_, chosen = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(chosen, family=family, dualstack_ipv6=chosen[0] == "::")
    except (socket.gaierror, ValueError) as error:
        raise ConfigError(bad_host) from error
    except OSError as error:
        if error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
            raise ConfigError(bad_host) from error
        problem = "is already in use" if error.errno == errno.EADDRINUSE else f"is closed to us ({error.strerror})"
        raise ConfigError(
            f"Port {port} on {host} {problem}. Choose another with {flag}; 0 picks a free one."
        ) from error


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def host_of(address: str) -> str:
    return address.rsplit(":", 1)[0].strip("[]")


def is_loopback(bound_host: str) -> bool:
    """`bound_host` is numeric, as a socket's `getsockname` gives it."""
    return ipaddress.ip_address(bound_host).is_loopback
