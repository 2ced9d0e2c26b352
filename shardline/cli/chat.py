"""`shardline chat`: talk to a running server in the terminal."""

import io
import sys
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Annotated

from shardline.config.flags import Flag
from shardline.errors import ConfigError, ShardlineError, UnavailableError
from shardline.system.logs import printable

if TYPE_CHECKING:
    from shardline import Client, Options
    from shardline.cli.http_chat import HttpChat

_CONNECT_SECONDS = 10

# `shardline status` has these too.
ApiKey = Annotated[str | None, Flag("The server's key. Else SHARDLINE_API_KEY.")]
CaFile = Annotated[str | None, Flag("Use TLS, and trust the authorities in this PEM file.")]


def chat(
    address: Annotated[str, Flag("The server's gRPC address, or its HTTP URL.", positional=True)] = "127.0.0.1:50051",
    url: Annotated[str | None, Flag("The same, as `vllm chat` takes it.")] = None,
    system_prompt: Annotated[str | None, Flag("A system message to start with.")] = None,
    quick: Annotated[str | None, Flag("Answer this one message and exit.", "-q")] = None,
    temperature: Annotated[float | None, Flag("0 is greedy. Default: the model's.")] = None,
    max_tokens: Annotated[int | None, Flag("The most tokens in a reply.")] = None,
    api_key: ApiKey = None,
    tls: Annotated[bool, Flag("Use TLS, and trust the public authorities.")] = False,
    ca_file: CaFile = None,
) -> None:
    """Chat with a running server."""
    from shardline import Client  # Here, so that the other commands do not load gRPC for it.
    from shardline.cli.http_chat import HttpChat

    opening = [{"role": "system", "content": system_prompt}] if system_prompt else []
    options: Options = {"temperature": temperature, "max_tokens": max_tokens}
    address = url or address
    kind = HttpChat if address.lower().startswith(("http://", "https://")) else Client
    try:
        client = kind(address, api_key=api_key, tls=tls, ca_file=ca_file)
    except ValueError as error:
        raise ConfigError(str(error)) from None
    with client if isinstance(client, Client) else nullcontext():
        try:
            if isinstance(client, Client):
                name = client.model_info(timeout=_CONNECT_SECONDS).name
            else:
                name = client.model_name(_CONNECT_SECONDS)
            if quick is not None:
                _print_reply(client, [*opening, {"role": "user", "content": quick}], options)
            elif not _converse(client, name, opening, options):
                raise SystemExit(1)
        except ShardlineError as error:
            _report(error)
            raise SystemExit(1) from None


def _converse(client: "Client | HttpChat", model_name: str, opening: list[dict[str, str]], options: "Options") -> bool:
    """Run until the input ends. Return False if the last turn failed."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")  # A stray byte must not end the conversation.
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401 (Importing it gives input() line editing and history.)
        _note(f"Chatting with {model_name}. Ctrl-C stops a reply, /clear starts over, Ctrl-D leaves.")
    history, succeeded = list(opening), True
    while True:
        try:
            line = input("> " if interactive else "").strip()
        except (EOFError, KeyboardInterrupt):
            if interactive:
                print()
            return succeeded
        if line == "/clear":
            history = list(opening)
        elif line:
            asked = [*history, {"role": "user", "content": line}]
            try:
                history = [*asked, {"role": "assistant", "content": _print_reply(client, asked, options)}]
                succeeded = True
            except ShardlineError as error:
                _report(error)
                succeeded = False


def _print_reply(client: "Client | HttpChat", messages: list[dict[str, str]], options: "Options") -> str:
    """Print a reply as it comes, and return as much of it as came, without its reasoning."""
    text, finish_reason, reasons = "", None, False
    try:
        with suppress(KeyboardInterrupt), client.stream_chat(messages, **options) as stream:
            for chunk in stream:
                if chunk.reasoning:  # Dimmed, and on stderr so that a pipe gets only the answer.
                    shown = _printable(chunk.reasoning)
                    print(
                        f"\x1b[2m{shown}\x1b[0m" if sys.stderr.isatty() else shown, end="", file=sys.stderr, flush=True
                    )
                    reasons = True
                if reasons and chunk.text:
                    _note("\n")
                    reasons = False
                text, finish_reason = text + chunk.text, chunk.finish_reason
                print(_printable(chunk.text), end="", flush=True)
    finally:
        if reasons:
            _note("")
        if text:
            print(flush=True)
    if finish_reason != "stop":
        _note("[cancelled]" if finish_reason is None else "[cut off at the token limit]")
    return text


def _report(error: ShardlineError) -> None:
    _note(f"Error: {error}")
    if isinstance(error, UnavailableError):
        _note("Check that `shardline serve` is ready, and that this is an address that it printed.")
        _note("A server with TLS needs https://, --tls or --ca-file.")
    elif getattr(error, "field", None) == "messages" and sys.stdin.isatty():
        _note("/clear starts a new conversation.")


def _note(text: str) -> None:
    print(_printable(text), file=sys.stderr)


def _printable(text: str) -> str:
    shown = printable(text.replace("\r", ""))
    encoding = sys.stdout.encoding or "utf-8"
    return shown.encode(encoding, "backslashreplace").decode(encoding)
