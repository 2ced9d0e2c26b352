"""Compare `shardline plan` with the KV cache that `serve` gets on this machine's GPUs, with random weights.

Usage: python scripts/check_plan.py MODEL... [-- FLAGS]. It fails if a plan is more than 5% off.
"""

import json
import re
import subprocess
import sys

SHARDLINE = (sys.executable, "-m", "shardline")
TOLERANCE = 0.05


def served_tokens(model: str, flags: list[str]) -> int:
    """Waits until it serves, since the graphs must also fit in what was left for them."""
    command = [*SHARDLINE, "serve", model, "--skip-tokenizer-init", "--port", "0", "--grpc-port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        log = ""
        try:
            for line in server.stderr:
                log += line
                if line.startswith("Serving "):
                    return int(re.search(r"KV cache: ([\d,]+) tokens", log)[1].replace(",", ""))
        finally:
            server.terminate()
            server.communicate()
    sys.exit(f"{model} did not start:\n{log}")


def main(arguments: list[str]) -> None:
    end = arguments.index("--") if "--" in arguments else len(arguments)
    models, flags = arguments[:end], ["--load-format", "dummy", "-tp", "1", *arguments[end + 1 :]]
    if not models:
        sys.exit(__doc__)
    errors = []
    for model in models:
        planning = subprocess.run([*SHARDLINE, "plan", model, "--json", *flags], stdout=subprocess.PIPE)
        if planning.returncode:
            sys.exit(planning.returncode)
        planned, served = json.loads(planning.stdout)["kv_tokens"], served_tokens(model, flags)
        errors.append(planned / served - 1)
        print(f"{model}: plan {planned:,}, serve {served:,} tokens ({errors[-1]:+.1%})", flush=True)
    sys.exit(max(map(abs, errors)) > TOLERANCE)


if __name__ == "__main__":
    main(sys.argv[1:])
