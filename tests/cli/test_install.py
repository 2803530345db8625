"""Relight as users install it. Its dependencies are borrowed from this environment, to save a download of torch."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.processes import Server

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet"]


def wheel(folder):
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", folder, ROOT], check=True)
    return next(folder.glob("relight-*.whl"))


def git_url(_):
    if not (ROOT / ".git").exists():
        pytest.skip("the source is not in a git repository")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, pytest.param(git_url, marks=pytest.mark.slow)])
def test_an_install_serves_from_outside_the_checkout(source, tiny, tmp_path):
    venv.create(home := tmp_path / "venv")
    python, [site] = home / "bin/python", home.glob("lib/*/site-packages")
    subprocess.run([*PIP, "--python", python, "install", "--no-deps", source(tmp_path)], check=True)
    # A folder that is named in a .pth file has its own .pth files left unread, the editable install's among them.
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    where = subprocess.check_output([python, "-c", "import relight; print(relight.__file__)"], cwd=tmp_path, text=True)
    assert where.startswith(str(site))
    with Server(command=[home / "bin/relight", "serve", tiny, "--port=0"], cwd=tmp_path) as server:
        assert server.chat(max_tokens=4, ignore_eos=True)["usage"]["completion_tokens"] == 4
