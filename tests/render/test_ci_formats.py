import json
from dataclasses import replace

import pytest

from shapecheck.render import render
from shapecheck.report import Budget, Finding, Outcome, Report

FINDING = Finding(
    "over-budget",
    "error",
    "100% of `layers[0](x)`\n::warning::second line",
    help="``` <b>",
    file="my models/a,b.py",
    line=19,
    source="    return self.fc(x)",
    column=11,
    end_column=21,
    fix_line=12,
)
REPORT = Report("Net", "eval", params=7, findings=(FINDING,), budgets=(Budget("params", 7, 5),))
OUTCOMES = [Outcome("net", REPORT), Outcome("<b>|@me", error="no such\nfile")]


@pytest.fixture(autouse=True)
def in_a_folder_of_a_checkout(tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    (tmp_path / "src").mkdir()
    monkeypatch.chdir(tmp_path / "src")
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)


def test_github_gets_one_escaped_command_for_each_finding():
    finding, failure, summary = render(OUTCOMES, "github").split("\n")
    assert finding.startswith(
        "::error file=src/my models/a%2Cb.py,line=19,col=12,endColumn=21,title=over-budget"
        "::net: 100%25 of `layers[0](x)`%0A::warning::second line%0Ahelp: "
    )
    assert failure == "::error title=could not check <b>|@me::no such%0Afile"
    assert summary == "shapecheck: 2 models, 2 failed"


def test_a_note_without_a_place_is_a_plain_notice():
    report = replace(REPORT, findings=(Finding("stacked-linear", "note", "hm"),))
    assert render([Outcome(None, report)], "github").startswith("::notice title=stacked-linear::hm")


def test_sarif_locates_findings_and_owns_up_to_failures():
    log = json.loads(render(OUTCOMES, "sarif"))
    [run] = log["runs"]
    [result] = run["results"]
    assert log["version"] == "2.1.0"
    assert result["ruleId"] in [rule["id"] for rule in run["tool"]["driver"]["rules"]]
    assert result["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "src/my%20models/a%2Cb.py"},
        "region": {"startLine": 19, "startColumn": 12, "endColumn": 22},
    }
    assert result["relatedLocations"][0]["physicalLocation"]["region"] == {"startLine": 12}
    assert r"layers\[0\](x)" in result["message"]["text"]
    assert run["invocations"][0]["executionSuccessful"] is False


def test_markdown_keeps_the_users_text_inert():
    page = render(OUTCOMES, "markdown")
    assert "| `net` | 7 > 5 | 0 | 0 B | **over-budget** |" in page
    assert "| <code>&#60;b&#62;&#124;&#64;me</code> |  |  |  | **could not check** |" in page
    assert "````text\nerror[over-budget]" in page
    assert "<b>" not in "".join(page.split("````")[::2])


@pytest.mark.parametrize(
    ("file", "config", "uri"),
    [
        ("a.ipynb", None, "src/a.ipynb"),
        (None, "pyproject.toml", "src/pyproject.toml"),
        (None, None, "src"),
    ],
)
def test_every_sarif_result_has_a_file_a_line_and_no_placeholder(file, config, uri):
    finding = Finding("forward-raises", "error", "must be in {0}", file=file, line=7)
    outcome = Outcome(None, replace(REPORT, findings=(finding,)), config=config)
    [result] = json.loads(render([outcome], "sarif"))["runs"][0]["results"]
    place = result["locations"][0]["physicalLocation"]
    assert place == {"artifactLocation": {"uri": uri}, "region": {"startLine": 1}}
    assert result["message"]["text"] == "must be in {{0}}"
