"""Sharing a limit among clients, without taking back what any of them has been given."""

from collections.abc import Mapping


def has_room(limit: int, held: Mapping[int, int], client: int, amount: int = 1) -> bool:
    """Whether a client may take `amount` more, given what each holds.

    Anyone may fill the limit. Beyond it, a client still gets an equal share among those that hold any, or its first
    request if that is larger. The total thus passes the limit until those that are over their share have drained.
    """
    own = held.get(client, 0)
    if sum(held.values()) + amount <= limit:
        return True
    return own + amount <= (limit / sum(map(bool, held.values())) if own else limit)
