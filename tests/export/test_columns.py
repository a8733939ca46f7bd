"""A new figure of a row is one line in `Row`, and reaches every format from there."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import layerclock
from layerclock import _core

ADDED = """\
    flops: int | None = field(default=None, metadata=_column(heading="FLOPs", since=99))
"""
CHECK = """
import dataclasses, sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "ScikitBuild" not in repr(finder)]
import layerclock
from made_up import profile_of

profile = profile_of({"forward a": 1})
assert "FLOPs" not in str(profile)
profile = dataclasses.replace(profile, layers=(dataclasses.replace(profile["a"], flops=4321),))
assert "FLOPs" in str(profile) and "4,321" in str(profile)
assert profile.to_dataframe()["flops"].tolist() == [4321]
for name, text in (("p.html", "4,321"), ("p.csv", "4321"), ("p.json", '"version":99')):
    profile.save(name)
    assert text in open(name, encoding="utf-8").read(), name
assert layerclock.load("p.json")["a"].flops == 4321
assert layerclock.load(sys.argv[1])["a"].flops is None
"""


def test_a_new_column_is_one_edit(tmp_path):
    package = shutil.copytree(Path(layerclock.__file__).parent, tmp_path / "layerclock")
    shutil.copy(_core.__file__, package)
    lines = (package / "_model/profile.py").read_text().splitlines(keepends=True)
    lines.insert(next(i for i, line in enumerate(lines) if '"Bootstraps"' in line) + 1, ADDED)
    (package / "_model/profile.py").write_text("".join(lines))
    tests = Path(__file__).parents[1]
    command = [sys.executable, "-c", CHECK, tests / "saved/version_2.json"]
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{tests / 'helpers'}"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
