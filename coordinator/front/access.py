"""Checking API keys, and what each may call."""

from collections.abc import Iterable, Sequence
from itertools import count
from typing import NamedTuple

from shardline.config.tenants import Role, Tenant, key_digest
from shardline.errors import AuthenticationError, PermissionDeniedError

_OPERATOR_ROUTES = ("/metrics", "/status", "/profile", "/v1/load_lora_adapter", "/v1/unload_lora_adapter")


class Caller(NamedTuple):
    client: int = 0  # What the engine knows it by: the owner of a share, a prefix cache and stored responses.
    tenant: Tenant | None = None  # None if it needed no key.


class ApiKeys:
    """With no tenants, everyone is let in."""

    def __init__(self, tenants: Sequence[Tenant], before: "ApiKeys | None" = None) -> None:
        """A name that was there `before` keeps its client. Any other gets one that has never been used."""
        kept = before.clients if before else {}
        unused = count(before._next_client if before else 1)
        self.tenants = tenants
        self.clients: dict[str, int] = {tenant.name: kept.get(tenant.name) or next(unused) for tenant in tenants}
        self._next_client: int = next(unused)
        self._owners = {digest: tenant for tenant in tenants for digest in tenant.key_digests}

    def identify(self, route: str, authorization: str, api_key: str = "") -> Caller:
        """Who is behind an Authorization or X-Api-Key header. Raises AuthenticationError.

        Anthropic's clients may send both, one of them meant for another server.
        """
        if not self.tenants:
            return Caller()
        scheme, _, key = authorization.strip().partition(" ")
        offered = ([key] if scheme.lower() == "bearer" else []) + ([api_key] if api_key else [])
        if not offered:
            raise AuthenticationError("This server needs an API key. Send it as 'Authorization: Bearer KEY'.")
        # Only digests are compared, so the time taken says nothing of any key.
        for each in offered:
            if tenant := self._owners.get(key_digest(each.strip())):
                _check_role(tenant.role, route)
                return Caller(self.clients[tenant.name], tenant)
        raise AuthenticationError("The API key is wrong, or has been withdrawn. Ask the server's operator for one.")

    def client_of(self, name: str, key_digests: Iterable[bytes]) -> int | None:
        """Of another coordinator's tenant. The name is not enough: in an upgrade, `key-1` may be two different keys."""
        if not self.tenants:
            return None if name else Caller().client
        owners = filter(None, map(self._owners.get, key_digests))
        return self.clients[name] if any(owner.name == name for owner in owners) else None


def _check_role(role: Role, route: str) -> None:
    if role == "metrics" and route != "/metrics":
        raise PermissionDeniedError("This key has the role metrics, so it can only read /metrics.")
    if role == "client" and route in _OPERATOR_ROUTES:
        raise PermissionDeniedError(f"{route} needs an operator's key, and this key has the role client.")
