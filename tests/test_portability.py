"""Nothing but --watch may rest on what Windows lacks, or on the system's default encoding."""

import ast
import re
from pathlib import Path

import shapecheck

PACKAGE = Path(shapecheck.__file__).parent
SOURCES = {
    path.relative_to(PACKAGE).as_posix(): path.read_text(encoding="utf-8")
    for path in PACKAGE.rglob("*.py")
}
POSIX_ONLY = re.compile(
    r"\b(import|from) (fcntl|grp|posix|pty|pwd|resource|select|termios|tty)\b"
    r"|\bos\.(fork|kill|wait|setsid|setpg|getpg|gete?[ug]id|pread|pwrite|mkfifo|uname|sched_)"
    r"|\bsignal\.(alarm|pause|setitimer|pthread_|SIG(ALRM|CHLD|HUP|KILL|PIPE|QUIT|USR))"
    r"|[\"']/(dev|proc|tmp)\b"
)


def uses_the_default_encoding(call):
    name = ast.unparse(call.func).rpartition(".")[2]
    is_binary = any(ast.unparse(value) in ("'rb'", "'wb'") for value in call.args)
    is_builtin_open = ast.unparse(call.func) == "open" and not is_binary
    is_text = is_builtin_open or name in ("read_text", "write_text")
    return is_text and "encoding" not in [keyword.arg for keyword in call.keywords]


def test_only_watching_needs_posix():
    users = {name for name, text in SOURCES.items() if POSIX_ONLY.search(text)}
    only_name_it = {"cli/output.py", "sandbox/audit.py", "sandbox/landlock.py"}
    ask_first = {"dry_run/execution.py", "dry_run/process.py", "trace/isolation/stand_ins.py"}
    assert users - only_name_it - ask_first == {"cli/watch.py"}


def test_text_files_name_their_encoding():
    assert not [
        f"{name}:{node.lineno}"
        for name, text in SOURCES.items()
        if re.search(r"open\(|_text\(", text)
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Call) and uses_the_default_encoding(node)
    ]
