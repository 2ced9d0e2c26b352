"""A subscriber to KV events that keeps its index as llm-d does: by tokens, through each block's parent."""

import contextlib

import msgpack
import zmq


class Index:
    def __init__(self):
        self.prefixes = {}  # By hash: all tokens up to the block's end, or None if they or its parent are unknown.
        self.media = {"GPU": set(), "CPU": set()}

    def apply(self, events):
        for event in events:
            if event["type"] == "AllBlocksCleared":
                self.prefixes, self.media = {}, {medium: set() for medium in self.media}
                continue
            tier = self.media[event["medium"]]
            assert all(2**63 <= each < 2**64 for each in event["block_hashes"])
            if event["type"] == "BlockRemoved":
                for each in event["block_hashes"]:
                    tier.remove(each)
                    if not any(each in other for other in self.media.values()):
                        del self.prefixes[each]
                continue
            size, tokens, parent = event["block_size"], event["token_ids"], event["parent_block_hash"]
            assert event["type"] == "BlockStored" and len(tokens) in (0, size * len(event["block_hashes"]))
            before = () if parent is None else self.prefixes.get(parent)
            for count, each in enumerate(event["block_hashes"], 1):
                assert each not in tier, "llm-d counts stores, so it would need a second removal"
                tier.add(each)
                self.prefixes[each] = (*before, *tokens[: count * size]) if tokens and before is not None else None

    def cached_length(self, prompt, block_size):
        known, length = set(self.prefixes.values()), 0
        while length + block_size <= len(prompt) and tuple(prompt[: length + block_size]) in known:
            length += block_size
        return length


class Subscriber(Index):
    def __init__(self, socket):
        super().__init__()
        self.socket, self.received, self.has_started = socket, [], False

    def read(self):
        """Apply what has arrived, from the first clearing on."""
        while self.socket.poll(0):
            self.received.append(frames := self.socket.recv_multipart())
            _, events, rank = msgpack.unpackb(frames[2])
            assert len(frames) == 3 and len(frames[1]) == 8 and rank == 0
            self.has_started |= events == [{"type": "AllBlocksCleared"}]
            self.apply(events if self.has_started else [])
        return self


@contextlib.contextmanager
def subscribe(endpoint, listens=False):
    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.linger = 0
        socket.subscribe("kv@")
        (socket.bind if listens else socket.connect)(endpoint)
        yield Subscriber(socket)
