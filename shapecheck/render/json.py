"""JSON: one model's report, or a project's reports under `models`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from shapecheck.report import SCHEMA, Outcome


def render(outcomes: Sequence[Outcome]) -> str:
    if outcomes[0].name is None:
        return json.dumps({"schema": SCHEMA} | _entry(outcomes[0]), indent=2)
    models = {outcome.name: _entry(outcome) for outcome in outcomes}
    return json.dumps({"schema": SCHEMA, "models": models}, indent=2)


def _entry(outcome: Outcome) -> dict[str, Any]:
    return outcome.report.to_dict() if outcome.report else {"error": outcome.error}
