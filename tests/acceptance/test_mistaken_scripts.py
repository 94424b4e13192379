"""Training scripts with a mistake, each marked up to give its corrected form too."""

import re

import pytest
from manifests import contents, dry_run, for_each

pytestmark = pytest.mark.slow
MARKS = re.compile(r"(  #[-+!]( #!)?)?$")


def lines_without(mark, case):
    lines = (case["home"] / f"{case['name']}.py").read_text().splitlines()
    return [line for line in lines if mark not in MARKS.search(line)[0]]


def run_lines(lines, case, folder):
    (folder / "train.py").write_text("".join(MARKS.sub("", line) + "\n" for line in lines))
    (folder / "kept").mkdir()
    (folder / "kept" / "best.pth").write_text("three days of training")
    before = contents(folder)
    result = dry_run(folder, "train.py", case["args"], case.get("options", []))
    assert contents(folder) == before
    return result


@for_each("scripts/cases.json", where=lambda case: case["rules"])
def test_the_mistake_is_found_at_its_line(case, tmp_path):
    lines = lines_without("#+", case)
    result = run_lines(lines, case, tmp_path)
    assert result.exit_code == 1, result.stderr
    marked = {number for number, line in enumerate(lines, 1) if line.endswith("#!")}
    named = [found for found in result.problems if found["rule"] in case["rules"]]
    assert marked & {found[key] for found in named for key in ("line", "fix_line")}


@for_each("scripts/cases.json")
def test_the_corrected_script_passes(case, tmp_path):
    result = run_lines(lines_without("#-", case), case, tmp_path)
    assert result.exit_code == 0, result
