"""Tells reads from writes. A command does not say which it is, so its line and its traces must."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from typing import TYPE_CHECKING

import msgspec

from softprobe_otel._util.lazy_patterns import lazy_pattern
from softprobe_otel.tape.format import Category, Entry

if TYPE_CHECKING:
    from softprobe_otel.episodes.calls import Call
    from softprobe_otel.tape.tape import Tape

_WORLD = {Category.TOOL_CALL, Category.MCP_CALL, Category.HTTP_CLIENT, Category.FILESYSTEM, Category.CHILD_PROCESS}
_INCIDENTAL = lazy_pattern(
    r"[/\\](__pycache__|\.(pytest|mypy|ruff)_cache|\.hypothesis|\.cache|\.git[/\\]index$|\.git$|\.coverage)|\.(log|jsonl)$"
)
_INSPECTS = lazy_pattern(
    r"(?:(?:uv|poetry|pdm|hatch) run )?(?:"
    r"cat|cd|cmp|cut|diff|du|echo|file|[ef]?grep|head|jq|ls|nl|pwd|rg|sort|stat|tail|test|tree|uname|uniq|wc|which"
    r"|find(?!.* -(?:delete|exec|ok))|sed -n"
    r"|git(?: --no-pager| -[Cc] \S+)* (?:blame|cat-file|describe|diff|grep|log|ls-files|ls-tree|rev-parse|show|status)"
    r"|(?:(?:<python>|python[\d.]*)(?: -\w+)* -m )?(?:pytest|unittest|mypy|pyright|flake8|pylint|ruff check)"
    r"|(?:cargo|go|make|npm|npm run|pnpm|yarn) test"
    r")(?: .*)?",
    re.DOTALL,
)
_HANDLES_FILES = lazy_pattern(
    r"(?:b?unzip2?|bzip2|cat|cd|chmod|cp|echo|gunzip|gzip|ln|ls|mkdir|mktemp|mv|printf|pwd|rm|rmdir|touch|true|uname"
    r"|which|xz|zip|tar(?!.*(?::|--to-command|--checkpoint))|ssh-keygen|openssl (?:req|x509|gen\w+)|\S+ --version\Z"
    r"|cut|date|dd|[ef]?grep|head|sed|seq|sleep|sort|tail|tee|tr|truncate|wc|find(?!.* -(?:exec|ok))"
    r"|python[\d.]* -m venv(?!.*--upgrade-deps)"
    r"|git(?: --no-pager| -C \S+| -c \S+(?: [A-Z]\w*)*)* (?:add|branch|checkout|commit|config|diff|init|log"
    r"|apply|cat-file|cherry-pick|clean|describe|for-each-ref|hash-object|ls-tree|rebase(?!.* (?:-x|--exec))|restore"
    r"|rev-list|revert|show-ref|symbolic-ref|update-index|update-ref|version|(?:commit|read|write)-tree"
    r"|ls-files|merge|mv|reset|rev-parse|rm|show|stash|status|switch|tag|worktree|remote add|clone(?!.*:))"
    r")(?: .*)?",
    re.DOTALL,
)
_WRITES = lazy_pattern(r"(?<!<cwd)(?<!<python)(?<!<project)(?<!<workspace)>")
_SENDS = lazy_pattern(r"\b(?:aws|az|curl|docker|gcloud|gh|git|kubectl|mail|mysql|psql|rsync|scp|sendmail|ssh|wget)\b")
# The group is what a shell still looks into, or a comment, whose apostrophe opens nothing.
_QUOTED = lazy_pattern(r"""("(?:\\.|[^"\\])*"|\\.|#[^\n]*)|'[^']*'""", re.DOTALL)
_QUIET_REDIRECTION = lazy_pattern(r"\d?>(?:&\d| ?/dev/null)")


def may_write(call: Call | Entry) -> bool:
    """Return whether a call may change something outside.

    Model calls, what a person types, the clock and the opening of a connection do not.
    """
    if call.read_only or call.model_call or call.category not in _WORLD:
        return False
    return call.category is not Category.HTTP_CLIENT or not call.operation.startswith(("CONNECT ", "OPTIONS "))


def is_incidental(path: str) -> bool:
    """Return whether a path is a cache or a log, whose content is no part of the work."""
    return bool(_INCIDENTAL.search(path))


def changed_files(entry: Entry, tape: Tape) -> bool:
    """Return whether an entry's call changed a file that is not a cache or a log."""
    listed = (entry.response.attachments or {}).get("files")
    if listed is None:
        return False
    with contextlib.suppress(ValueError, TypeError, KeyError):
        facts = msgspec.json.decode(tape.store.read(listed))
        # A folder's time moves whenever a cache is made in it.
        return any(not is_incidental(f["at"]) and (f["kind"] != "dir" or "content" in f) for f in facts)
    return True


def only_inspects(line: str) -> bool:
    """Return whether each part of a command line is a well-known way to look at files or to test them."""
    return _each_part_is(_INSPECTS, line)


def only_handles_files(line: str) -> bool:
    """Return whether each part is a well-known way to handle local files, and runs no other code."""
    return _each_part_is(_HANDLES_FILES, line, may_redirect=True)


def _each_part_is(known: re.Pattern[str], line: str, *, may_redirect: bool = False) -> bool:
    lexer = shlex.shlex(
        _QUIET_REDIRECTION.sub("", line).replace("<python>", "python"), posix=True, punctuation_chars=True
    )
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        words = list(lexer)
    except ValueError:
        return False
    if len(words) == 3 and os.path.basename(words[0]) in ("sh", "bash", "zsh") and words[1] in ("-c", "-lc"):
        return _each_part_is(known, words[2], may_redirect=may_redirect)
    parts: list[list[str]] = [[]]
    for word in words:
        if word in ("&&", "||", ";", "|", "&"):
            parts.append([])
        else:
            parts[-1].append(word if parts[-1] else os.path.basename(word))
    hides_more = re.search(r"[`\n]|[$<]\(|>\(", _QUOTED.sub(r"\1", line)) or (
        not may_redirect and _WRITES.search(_QUIET_REDIRECTION.sub("", line))
    )
    return not hides_more and all(known.fullmatch(" ".join(part)) for part in parts)


def may_send(line: str) -> bool:
    """Return whether a command is well known for changing things elsewhere, which leaves no trace in the files."""
    return bool(_SENDS.search(line))
