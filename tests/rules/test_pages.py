"""Each rule's page shows a wrong and a right model. These tests run them as printed."""

import json
import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from shapecheck.cli.command import command
from shapecheck.report import catalog

EXAMPLE = re.compile(r"^## (Wrong|Right)\n.*?^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def examples(rule):
    return dict(EXAMPLE.findall(catalog.find(rule).page))


WITH_COMMANDS = [
    rule for rule in catalog.rules() if examples(rule).get("Wrong", "").startswith("# shapecheck ")
]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(code):
        Path("model.py").write_text(code, encoding="utf-8")
        words = shlex.split(code.partition("\n")[0])[2:]
        at = 1 if words[0] == "run" else len(words)  # what follows a script goes to the script
        words[at:at] = ["--format", "json", "-o", "report.json"]
        result = CliRunner().invoke(command, words)
        assert result.exit_code in (0, 1), result.output
        return json.loads(Path("report.json").read_text(encoding="utf-8"))["findings"]

    return run


@pytest.mark.parametrize("rule", catalog.rules())
def test_page_has_a_summary_and_both_examples(rule):
    assert catalog.find(rule).summary.endswith(".")
    assert list(examples(rule)) == ["Wrong", "Right"]


@pytest.mark.parametrize("rule", WITH_COMMANDS)
def test_wrong_example_breaks_its_rule_alone(rule, run):
    findings = run(examples(rule)["Wrong"])
    shown = [found for found in findings if found["severity"] != "note" or found["rule"] == rule]
    assert [found["rule"] for found in shown] == [rule]
    assert shown[0]["line"]


@pytest.mark.parametrize("rule", WITH_COMMANDS)
def test_right_example_has_no_finding(rule, run):
    assert run(examples(rule)["Right"]) == []


def test_manual_is_up_to_date():
    manual = Path(__file__).parents[2] / "docs" / "rules.md"
    assert manual.read_text(encoding="utf-8") == catalog.manual() + "\n", (
        "run: python -m shapecheck.report.catalog > docs/rules.md"
    )
