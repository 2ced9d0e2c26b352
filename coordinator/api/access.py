"""Checking API keys."""

import hmac
from collections.abc import Sequence
from hashlib import sha256

from shardline.errors import AuthenticationError
from shardline.keys import clean_key


class ApiKeys:
    def __init__(self, keys: Sequence[str]) -> None:
        """With no keys, everyone is let in. Raises ConfigError."""
        source = "of --api-key (or SHARDLINE_API_KEY, or VLLM_API_KEY)"
        self._digests = [_digest(clean_key(key, f"Key {number} {source}")) for number, key in enumerate(keys, 1)]

    def identify(self, authorization: str) -> bytes:
        """Bytes that differ from key to key, given an Authorization header. Raises AuthenticationError."""
        if not self._digests:
            return b""
        scheme, _, key = authorization.strip().partition(" ")
        if scheme.lower() != "bearer":
            raise AuthenticationError("This server needs an API key. Send it as 'Authorization: Bearer KEY'.")
        # Digests have one length, and all are compared, so the time taken says nothing of any key.
        digest = _digest(key.strip())
        if not sum(hmac.compare_digest(digest, known) for known in self._digests):
            raise AuthenticationError("The API key is wrong. Use one that the server was started with.")
        return digest


def _digest(key: str) -> bytes:
    return sha256(key.encode(errors="backslashreplace")).digest()
