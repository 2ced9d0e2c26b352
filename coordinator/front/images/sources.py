"""An image's file: in the request, from an allowed domain, or from the allowed folder."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

import aiohttp
from pydantic import ConfigDict, TypeAdapter
from yarl import URL

from shardline.coordinator.front import limits
from shardline.coordinator.front.fields import brief

_MOST_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_AS_DATA = "Send it as a data: URL"
_BASE64 = TypeAdapter(bytes, config=ConfigDict(val_json_bytes="base64"))  # Four times as fast as binascii.


class BadImage(Exception):
    """Its words follow "Image N"."""


def read_file(url: str, domains: Sequence[str], folder: Path | None) -> bytes:
    """It may wait for the network, so never call it on an event loop. `folder` has its links resolved."""
    match url[:6].partition(":")[0].lower():
        case "data":
            return _decode(url)
        case "http" | "https":
            return asyncio.run(_fetch(url, domains))
        case "file":
            return _read_local(url, folder)
    raise BadImage(f"is at {brief(url)}. {_AS_DATA}, such as data:image/png;base64,iVBOR...")


def _decode(url: str) -> bytes:
    header, _, data = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise BadImage("has a data: URL that is not base64. Write it as in data:image/png;base64,iVBOR...")
    for space in " \t\r\n":  # Some encoders wrap their lines.
        data = data.replace(space, "") if space in data else data  # `in` is the faster search.
    try:
        return _BASE64.validate_python(data.rstrip("="))
    except ValueError:
        raise BadImage("is not valid base64. Encode the whole file.") from None


def _read_local(url: str, folder: Path | None) -> bytes:
    if folder is None:
        raise BadImage(f"is a file. {_AS_DATA}, or start the server with --allowed-local-media-path.")
    try:
        parts = urlsplit(url)
        path = Path(unquote(parts.path)).resolve()
        if parts.netloc in ("", "localhost") and path.is_relative_to(folder) and path.is_file():
            with path.open("rb") as file:
                return _within_limit(file.read(limits.MAX_IMAGE_FILE_BYTES + 1))
    except (OSError, ValueError, RuntimeError):  # The last is a loop of links.
        pass
    # One message for all, so that it tells nothing of other files.
    raise BadImage(f"is {brief(url)}, which is not a readable file under --allowed-local-media-path.")


async def _fetch(url: str, domains: Sequence[str]) -> bytes:
    try:
        target = URL(url)
        async with asyncio.timeout(limits.IMAGE_FETCH_SECONDS), aiohttp.ClientSession() as session:
            for _ in range(1 + _MOST_REDIRECTS):
                if target.scheme not in ("http", "https") or not {target.host, target.raw_host} & {*domains}:
                    raise BadImage(
                        f"would come from {brief(target.host)}, which is not in --allowed-media-domains. {_AS_DATA}."
                    )
                async with session.get(target, allow_redirects=False) as response:
                    if response.status not in _REDIRECTS:
                        return await _read_body(response)
                    target = target.join(URL(response.headers.get("Location", "")))
        problem = f"it redirects over {_MOST_REDIRECTS} times"
    except TimeoutError:
        problem = f"it took over {limits.IMAGE_FETCH_SECONDS} s"
    except (aiohttp.ClientError, ValueError) as error:
        problem = type(error).__name__
    raise BadImage(f"could not be fetched from {brief(url)}: {problem}. {_AS_DATA}.")


async def _read_body(response: aiohttp.ClientResponse) -> bytes:
    if response.status != 200:
        raise BadImage(f"could not be fetched: its server answered {response.status}. Check the URL.")
    body = bytearray()
    while len(body) <= limits.MAX_IMAGE_FILE_BYTES and (part := await response.content.readany()):
        body += part
    return _within_limit(bytes(body))


def _within_limit(content: bytes) -> bytes:
    if len(content) > limits.MAX_IMAGE_FILE_BYTES:
        raise BadImage(f"has over {limits.MAX_IMAGE_FILE_BYTES} bytes. Send a smaller one.")
    return content
