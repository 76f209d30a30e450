"""Which lines of a command's input were passwords, to judge by what it asked, or by what it is."""

from __future__ import annotations

import re
from collections.abc import Iterable

from softprobe_otel.redaction import is_secret_answer

_MOST_ANSWERS = 8  # a longer input that was sent unasked is data
_LOOKED_AT = 4096
_READS_ONLY_PASSWORDS = re.compile(r"(?:sudo )?(?:\S*/)?(?:ch|smb)?passwd(?: |$)")
_READS_ONE = re.compile(
    r"(?:sudo )?(?:\S*/)?(?:kinit\b|htpasswd .*-\w*i|openssl .*-pass(?:in|out)? stdin|(?:vault|bao) login -$"
    r"|cryptsetup (?:open|luks)|gh secret set )"
)
_QUESTION = re.compile(r"[^\n:?]*(?::(?!//)|\?)[ \t]?")
_WARNING = re.compile(r"(?i)invalid|incorrect|wrong|bad|weak|missing|expired|found|hard.?coded|generated")


def password_lines(operation: str, typed: bytes, outputs: Iterable[tuple[int, bytes]]) -> set[int]:
    """Return the numbers of the input lines that are passwords.

    `outputs` are the command's outputs in order, each with the number of bytes that it had been sent by then.
    """
    count = typed.rstrip(b"\n").count(b"\n") + 1
    if _READS_ONLY_PASSWORDS.match(operation):
        return set(range(count))
    found = {0} if _READS_ONE.match(operation) else set()
    said: dict[int, str] = {}
    for sent, output in outputs:
        said[sent] = (said.get(sent, "") + output[-_LOOKED_AT:].decode(errors="replace"))[-_LOOKED_AT:]
    number = counted = 0
    for sent, text in said.items():
        number, counted = number + typed.count(b"\n", counted, sent), sent
        if is_secret_answer(text, typed[sent : sent + _LOOKED_AT].partition(b"\n")[0].decode(errors="replace")):
            found.add(number)
    if count <= _MOST_ANSWERS and len(said.keys() - {0}) <= 1 and len(typed) <= _LOOKED_AT:
        found |= _answered_ahead("".join(said.values()), typed.decode(errors="replace"))
    return found


def _answered_ahead(output: str, typed: str) -> set[int]:
    """Return the password lines of input that was sent before its prompts, pairing the two by order.

    With no terminal to echo the answers, the prompts run on in one line, or each ends its own.
    """
    if "pass" in typed.lower() and re.search(r"(?i)pass(word|phrase)\W*[:=]", typed):  # the output only repeats it
        return set()
    asked: list[str] = []
    for line in output.split("\n"):
        questions = _QUESTION.findall(line)
        wanted = [at for at, question in enumerate(questions) if re.search(r"(?i)pass ?(word|phrase)", question)]
        asked += questions if "".join(questions) == line else questions[: max(wanted, default=-1) + 1]
    pairs = enumerate(zip(asked, typed.split("\n"), strict=False))
    return {
        at for at, (question, answer) in pairs if is_secret_answer(question, answer) and not _WARNING.search(question)
    }
