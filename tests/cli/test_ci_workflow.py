"""The last step of the workflow in docs/ci.md, as written, on a real repository."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

PAGE = (Path(__file__).parents[2] / "docs" / "ci.md").read_text(encoding="utf-8")
STEP = dedent(PAGE.partition("run: |\n")[2].partition("```")[0])
MODEL = "from torch import nn\ndef net(): return nn.Linear(4, {})\n"


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("git") and shutil.which("bash")), reason="needs git and bash")
def test_it_works_on_the_pull_request_that_adopts_it_and_on_the_next(tmp_path):
    repository = tmp_path / "repository"
    repository.mkdir()

    def commit(name, text):
        (repository / name).write_text(text)
        script = "git init -q && git add -A && git -c user.name=t -c user.email=t@t commit -qm t"
        subprocess.run(["bash", "-c", script], cwd=repository, check=True)

    def summary(run):
        folder = tmp_path / run
        folder.mkdir()
        places = {"RUNNER_TEMP": str(folder), "GITHUB_STEP_SUMMARY": str(folder / "summary")}
        script = f'shapecheck() {{ "{sys.executable}" -m shapecheck "$@"; }}\n{STEP}'
        subprocess.run(["bash", "-ec", script], cwd=repository, env=os.environ | places, check=True)
        return (folder / "summary").read_text(encoding="utf-8")

    commit("m.py", MODEL.format(4))
    commit("pyproject.toml", '[tool.shapecheck.models.net]\nmodel = "m.py:net"\ninput = "2,4"\n')
    adopting = summary("adopting")
    assert "| ok |" in adopting and "could not check" not in adopting
    commit("m.py", MODEL.format(40))
    assert "parameters: 20 -> 200" in summary("later")
