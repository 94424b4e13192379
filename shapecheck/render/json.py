"""JSON: one report, or a project's reports under `models` and `scripts`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from shapecheck.report import SCHEMA, Outcome


def render(outcomes: Sequence[Outcome]) -> str:
    if outcomes[0].name is None:
        return json.dumps({"schema": SCHEMA} | _entry(outcomes[0]), indent=2)
    models = {each.name: _entry(each) for each in outcomes if not each.is_script}
    document = {"schema": SCHEMA, "models": models}
    if scripts := {each.name: _entry(each) for each in outcomes if each.is_script}:
        document["scripts"] = scripts
    return json.dumps(document, indent=2)


def _entry(outcome: Outcome) -> dict[str, Any]:
    return outcome.report.to_dict() if outcome.report else {"error": outcome.error}
