import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def stubs(root: Path) -> dict[str, str]:
    return {file.name: file.read_text() for file in (root / "shardline" / "v1").glob("*_pb2*")}


def test_the_committed_stubs_match_the_protos(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts" / "generate_stubs.py", tmp_path], check=True)
    assert stubs(ROOT) == stubs(tmp_path), "run scripts/generate_stubs.py"
