"""Checking API keys."""

import hmac
from collections.abc import Sequence
from hashlib import sha256

from shardline.errors import AuthenticationError
from shardline.system.keys import clean_key


class ApiKeys:
    def __init__(self, keys: Sequence[str]) -> None:
        """With no keys, everyone is let in. Raises ConfigError."""
        source = "of --api-key (or SHARDLINE_API_KEY, or VLLM_API_KEY)"
        self._digests = [_digest(clean_key(key, f"Key {number} {source}")) for number, key in enumerate(keys, 1)]

    def identify(self, authorization: str, api_key: str = "") -> int:
        """The client behind an Authorization or X-Api-Key header: its key's number from 1, or 0 if there are no keys.

        Anthropic's clients may send both, one of them meant for another server. Raises AuthenticationError.
        """
        if not self._digests:
            return 0
        scheme, _, key = authorization.strip().partition(" ")
        offered = ([key] if scheme.lower() == "bearer" else []) + ([api_key] if api_key else [])
        if not offered:
            raise AuthenticationError("This server needs an API key. Send it as 'Authorization: Bearer KEY'.")
        # Digests have one length, and all are compared, so the time taken says nothing of any key.
        digests = [_digest(each.strip()) for each in offered]
        matches = [hmac.compare_digest(digest, known) for digest in digests for known in self._digests]
        if True not in matches:
            raise AuthenticationError("The API key is wrong. Use one that the server was started with.")
        return matches.index(True) % len(self._digests) + 1


def _digest(key: str) -> bytes:
    return sha256(key.encode(errors="backslashreplace")).digest()
