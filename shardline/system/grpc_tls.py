"""gRPC server credentials that can be replaced while the server listens."""

from typing import Any

import grpc

from shardline.system.tls import KeyPair


class RenewableCredentials:
    """With an `authority`, clients must show a certificate that it has signed. Open connections outlive a renewal."""

    def __init__(self, pair: KeyPair, authority: bytes | None = None) -> None:
        self._renewals: list[grpc.ServerCertificateConfiguration] = []
        first = _configuration(pair, authority)
        fetch: Any = self._take_renewal  # The stubs forget that it may return None.
        self.credentials = grpc.dynamic_ssl_server_credentials(first, fetch, authority is not None)

    def renew(self, pair: KeyPair, authority: bytes | None = None) -> None:
        self._renewals[:] = [_configuration(pair, authority)]

    def _take_renewal(self) -> grpc.ServerCertificateConfiguration | None:
        """gRPC's own thread asks before each handshake."""
        return self._renewals.pop() if self._renewals else None


def _configuration(pair: KeyPair, authority: bytes | None) -> grpc.ServerCertificateConfiguration:
    return grpc.ssl_server_certificate_configuration([(pair.key, pair.certificate)], authority)
