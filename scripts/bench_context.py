"""Times one request's decoding at several lengths of context, with random weights. docs/performance.md has the figures.

Flags after -- go to `serve`.
"""

import argparse
import random
import re
import statistics
import subprocess
import sys
import time

from shardline import Client

TOKENS_OUT, RUNS = 513, 2


def measure(client: Client, context: int, draw: random.Random) -> tuple[float, float]:
    """Seconds to the first token, and for each later one."""
    prompt, sent = draw.choices(range(1000, 20000), k=context), time.perf_counter()
    stream = client.stream(prompt, max_tokens=TOKENS_OUT, ignore_eos=True, detokenize=False)
    (first_at, first_tokens), *_, (last_at, _) = [(time.perf_counter(), len(chunk.token_ids)) for chunk in stream]
    return first_at - sent, (last_at - first_at) / (TOKENS_OUT - first_tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--contexts", type=int, nargs="+", default=[4000, 100_000])
    parser.add_argument("flags", nargs="*")
    args, draw = parser.parse_intermixed_args(), random.Random(0)
    flags = ["--load-format=dummy", "--skip-tokenizer-init", "--port=0", "--grpc-port=0", *args.flags]
    command = [sys.executable, "-m", "shardline", "serve", args.model, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                print(line, end="", file=sys.stderr)
                if ready := re.match(r"Serving .* and grpc://(\S+)", line):
                    break
            else:
                sys.exit(1)
            with Client(ready[1]) as client:
                for context in args.contexts:
                    runs = [measure(client, context, draw) for _ in range(RUNS)]
                    first, later = map(statistics.median, zip(*runs, strict=True))
                    print(
                        f"{context:>9,} tokens: the first in {first:.3f} s, then {later * 1e3:.3f} ms each", flush=True
                    )
        finally:
            server.terminate()
            print(server.stderr.read(), end="", file=sys.stderr)


if __name__ == "__main__":
    main()
