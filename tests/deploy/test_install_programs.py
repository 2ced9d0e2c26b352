import os
import shutil
import subprocess

from tests.deploy.chart import ROOT


def test_it_is_no_failure_that_promtool_cannot_be_fetched(tmp_path):
    scripts = tmp_path / "scripts"
    scripts.mkdir()
    for name, body in {"micromamba": f"mkdir -p '{tmp_path}/.programs/bin'", "apt-get": "exit 100"}.items():
        (scripts / name).write_text(f"#!/bin/sh\n{body}\n")
        (scripts / name).chmod(0o755)
    script = shutil.copy(ROOT / "scripts" / "install_programs", scripts)
    done = subprocess.run(script, env={"PATH": f"{scripts}:{os.defpath}"}, capture_output=True, text=True)
    assert done.returncode == 0 and "could not fetch promtool" in done.stderr
    assert (tmp_path / ".programs" / "installed").exists()
