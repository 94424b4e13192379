"""Tell a report, as this or an earlier release wrote it, from a file of the user's."""

from __future__ import annotations

import json
import re
from typing import Any

_HEADING = r"(.+\n){1,5}?(one training step|one forward pass in eval mode|a dry run)( · .*)?\n"
_STATUS = r"Model +([A-Z].*  )?Result\n---"
_VERDICT = (
    r"No problems found|Found \d|The run stopped early|The \w+ ran only with repairs|Budgets\n"
    r"|The weights in |Changes since the baseline\n"
)
# How each text format starts, and how its last paragraph does: someone may have written below it.
_TEXT_FORMATS = (
    (_HEADING, _VERDICT),
    (rf"== .* ==\n\n|{_STATUS}", _STATUS),
    (r"could not check: ", r""),
    (r"## shapecheck\n\n\| Model \|", r"</details>\Z|(?s:.*)```\Z"),
    (r"<!DOCTYPE html>\n<html.*&#183; shapecheck</title>", r"(?s:.*)</html>\Z"),
    (r"(::(error|warning|notice) .*\n)*shapecheck: ([\d,]+ \w+, )+\d+ failed\Z", r""),
)


def is_report(text: str) -> bool:
    if text.lstrip().startswith("{"):
        try:
            data = json.loads(text)
            return _is_sarif(data) if "runs" in data else _is_json_report(data)
        except (ValueError, RecursionError, LookupError, TypeError, AttributeError):
            return False
    text = text.replace("\r\n", "\n").rstrip()  # git may check a report out with CRLF
    last = text.rpartition("\n\n")[2]
    return any(re.match(start, text) and re.match(end, last) for start, end in _TEXT_FORMATS)


def _is_sarif(log: Any) -> bool:
    return {run["tool"]["driver"]["name"] for run in log["runs"]} == {"shapecheck"}


def _is_json_report(data: Any) -> bool:
    if not isinstance(data["schema"], int):
        return False
    if "findings" in data or "error" in data:
        return _is_entry(data)
    entries = [*data["models"].values(), *data.get("scripts", {}).values()]
    return bool(entries) and all(map(_is_entry, entries))


def _is_entry(entry: Any) -> bool:
    keys = entry.keys() - {"schema"}
    return bool(keys == {"error"} or keys >= {"findings", "assumptions", "memory"})
