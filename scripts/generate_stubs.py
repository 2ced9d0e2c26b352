"""Write the gRPC stubs for `proto/` into the package, or into the folder given."""

import sys
from pathlib import Path

from grpc_tools import protoc

ROOT = Path(__file__).resolve().parent.parent


def generate(target: Path) -> int:
    outputs = [f"--{kind}_out={target}" for kind in ("python", "pyi", "grpc_python")]
    sources = [str(path) for path in sorted((ROOT / "proto").rglob("*.proto"))]
    return int(protoc.main(["protoc", f"-I{ROOT / 'proto'}", *outputs, *sources]))


if __name__ == "__main__":
    sys.exit(generate(Path(sys.argv[1]) if sys.argv[1:] else ROOT))
