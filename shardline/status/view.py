"""A snapshot of /status as a screen. Rates are over the time since an earlier snapshot."""

from datetime import timedelta

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from shardline.status.source import Snapshot
from shardline.system.logs import printable

_STYLES = {"serving": "green", "vacant": "red", "stopped": "red"}


def render(now: Snapshot, earlier: Snapshot | None, problem: str | None = None) -> RenderableType:
    if earlier is not None and earlier["uptime_seconds"] >= now["uptime_seconds"]:
        earlier = None  # The server has restarted.
    uptime = timedelta(seconds=int(now["uptime_seconds"]))
    parts: list[RenderableType] = [
        Text.assemble(_text(now["model"], "bold"), ": ", _state(now["phase"]), f", up {uptime}"),
        _text(f"Requests: {now['running']:,} running, {now['waiting']:,} waiting. KV cache: {now['kv_usage']:.0%}."),
        _text(f"Tokens/s: {_rate(now, earlier, 'prompt_tokens')} in, {_rate(now, earlier, 'generation_tokens')} out."),
    ]
    if now["gangs"]:
        parts += ["", _gangs(now), "", _ranks(now, earlier)]
    if now["idle_ranks"]:
        parts.append(_text(f"Ranks waiting for others to make a gang: {now['idle_ranks']}", "yellow"))
    if now["last_failure"]:
        parts += ["", _text(f"Gangs lost: {now['gang_restarts']}. Last failure: {now['last_failure']}", "yellow")]
    if problem:
        parts.insert(0, _text(f"{problem} This is the last that was seen:", "red"))
    return Group(*parts)


def _gangs(now: Snapshot) -> Table:
    has_host = any(gang.get("host_kv_tokens") for gang in now["gangs"])
    on_host = ("Host used", "Host tokens") * has_host
    table = _table(("Gang", "State"), ("Running", "Waiting", "KV used", "KV tokens", *on_host))
    for gang in now["gangs"]:
        state = _state(gang["state"])
        if gang["state"] == "loading":
            state.append(f" {gang['loaded_fraction']:.0%}")
        numbers = f"{gang['running']:,}", f"{gang['waiting']:,}", f"{gang['kv_usage']:.0%}", f"{gang['kv_tokens']:,}"
        host = (f"{gang['host_kv_usage']:.0%}", f"{gang['host_kv_tokens']:,}") if has_host else ()
        table.add_row(_text(gang["index"]), state, *numbers, *host)
    return table


def _ranks(now: Snapshot, earlier: Snapshot | None) -> Table:
    table = _table(("Gang", "Rank", "Worker", "Device"), ("Steps", "ms a step"))
    before = _by_place(earlier) if earlier else {}
    for place, rank in _by_place(now).items():
        past = before.get(place, rank)
        steps, seconds = rank["steps"] - past["steps"], rank["busy_seconds"] - past["busy_seconds"]
        step_time = f"{1000 * seconds / steps:.2f}" if steps > 0 and seconds >= 0 else "-"
        table.add_row(*map(_text, (*place, rank["worker"], rank["device"])), f"{rank['steps']:,}", step_time)
    return table


def _by_place(snapshot: Snapshot) -> dict[tuple[int, int], Snapshot]:
    return {(gang["index"], number): rank for gang in snapshot["gangs"] for number, rank in enumerate(gang["ranks"])}


def _rate(now: Snapshot, earlier: Snapshot | None, total: str) -> str:
    if earlier is None or now[total] < earlier[total]:
        return "-"
    return f"{(now[total] - earlier[total]) / (now['uptime_seconds'] - earlier['uptime_seconds']):,.0f}"


def _table(words: tuple[str, ...], numbers: tuple[str, ...]) -> Table:
    table = Table(*words, box=None, pad_edge=False)
    for heading in numbers:
        table.add_column(heading, justify="right")
    return table


def _state(name: str) -> Text:
    return _text(name, _STYLES.get(name, "yellow"))


def _text(value: object, style: str = "") -> Text:
    """Names and failures come from other machines, so they are neither markup nor control codes."""
    return Text(printable(str(value)), style)
