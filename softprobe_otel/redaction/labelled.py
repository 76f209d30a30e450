"""Reads the value that belongs to a credential's name, in settings, code, logs, markup, tables and JSON.

Any of these may itself lie in a JSON string, where a line break is `\\n` and a quote is `\\"`.
"""

import re
import string
from collections.abc import Iterator
from urllib.parse import unquote

from softprobe_otel._util.lazy_patterns import lazy_pattern
from softprobe_otel.redaction.documents import LINE_BREAK, QUOTE, SPACE, Documents, Member, depth_of, unescaped, up_to
from softprobe_otel.redaction.findings import Clue, Finding
from softprobe_otel.redaction.judging import Syntax, is_credential
from softprobe_otel.redaction.placeholders import MARK
from softprobe_otel.redaction.secret_names import Label, Secrecy, label_of, secrecy
from softprobe_otel.redaction.stores import stored_value
from softprobe_otel.redaction.tables import cells_below
from softprobe_otel.redaction.values import is_example, is_mixed_case_key, is_session_cookie

_BLANK = rb"(?:[ \t]|\\{1,4}t)"
# It ends as no base64 does, whose padding would be taken for the sign.
_TYPE = rb"""(?::[ ]?[&'A-Za-z][\w.\[\]|&' ]{0,40}?(?:(?<=[ \]])|(?<=[sS]tr)|(?<=ring))|[ ]string|\[\d*\])[ ]*"""

# The rest of a name, and how it is joined to what follows.
_JOIN = lazy_pattern(
    rb"""(?!\w*+(?:[,.]?[ ](?!(?:is|was|to|of|as|for|value|string)\b)[A-Za-z]{1,11}[ ,.\n]  # a word in a sentence
        | ":[ ]?(?:[\dtfn]|"(?:\w+[ ])?__secret_\w+?__") | \(\) | [(\[][a-z_]))  # no text, or replaced already
    [\w.-]{0,48}+(?<!\.)(?P<end>)(?:[ ]\d(?=:))?(?P<close>%(quote)b\]?|\*\*|`|\])?(?:
        (?P<assign>%(type)b=(?=[ "'\\])
          | %(blank)b*+(?:=>|(?:->|<-)(?=[ ])|(?:\|\||\?\?)(?=[ ]%(quote)b)
            |%%3[dD]|[:?]=|={2,3}(?=[ "'\\])|=|:(?!:|//)(?:\*\*)?))
      | (?P<element>(?:[ ][\w:]+=%(quote)b[\w\#:/.-]*%(quote)b)*>(?:<!\[CDATA\[)?)
      | (?P<call>\((?=b?%(quote)b))
      | (?P<path>/(?=[\w-]{16}))
      | (?P<listed>%(blank)b*+[,|;]|\t|\\t|%(br)b|</|\Z)
      | (?P<prose>(?:[ ]for[ ][^\s:]+(?:[ ][^\s:]+)?(?=:|[ ]is))?(?:[ ](?:is|was|to|of|as))?:?%(blank)b++
            (?=[`"'\\{]|[^\s\d]*+\d|\S{12}|value))
      | (?<=["'])[ ]*[}/]
    )"""
    % {b"quote": QUOTE, b"blank": _BLANK, b"br": LINE_BREAK, b"type": _TYPE},
    re.VERBOSE,
)
_NAME_REVERSED = lazy_pattern(rb"[\w.-]{0,96}")
_ESCAPE_BEFORE_NAME = lazy_pattern(rb"[nrt]|u[0-9a-f]{4}|x[0-9a-f]{2}")
_WORD_BEFORE = lazy_pattern(rb"(?:\\[nrt])?([A-Za-z]+) \Z")

_BEFORE_VALUE = lazy_pattern(
    rb"""%(blank)b*+
    (?:(?P<block>[|>][+-]?%(br)b[ ]+)|&[a-z_]+[ ]|!!\w+[ ]
      | %(br)b[ ]+(?:value:[ ]|(?P<item>-[ ])|(?=%(quote)b|[^\s:\\]++(?:%(br)b|\Z))))?
    (?P<list>[\[(]%(space)b*+)?(?:[\w.:]{0,24}(?:Secret\w*|String|from)\()?
    (?:[bru]?(?:(?:%(quote)b){2}(?=%(quote)b[^"'\\]))?(?P<quote>%(quote)b|`))?"""
    % {b"quote": QUOTE, b"blank": _BLANK, b"br": LINE_BREAK, b"space": SPACE},
    re.VERBOSE,
)
_NEXT_ITEM = lazy_pattern(rb"%b?(?:,%b*+|%b +- )(%b)?" % (QUOTE.join((b"(?:", b")")), SPACE, LINE_BREAK, QUOTE))
_SCHEME = lazy_pattern(rb"(?i:bearer|basic|token|bot|api-?key|key|ssws|negotiate|ntlm|splunk|oauth) +(?=\S)")
_BARE = lazy_pattern(rb"""(?:[^\s\0"'\\`]|\\{1,4}u(?!00[0-3])[0-9a-f]{4}|\\/){1,8192}+""")
_BARE_IN_LINE = lazy_pattern(rb"""(?:[^\s\0"\\]|\\{1,4}u[0-9a-f]{4}|\\/){1,8192}+""")
_WORDS = lazy_pattern(rb"""[^\r\n\0"\\#]{1,512}+""")
_LINE_END = lazy_pattern(rb"""[ \t]*(?:[\r\n\0]|\\{1,4}[rn]|\\u0000|\Z|\\*"(?:[,}\]]|\Z))|[ \t]+(?:[#;]|//|\\)""")
_LINE_START = lazy_pattern(
    rb"""(?:\A|[\n\0"']|\\n|\\u0000|[\w.]:\d+:|\d(?:\t|\\t))[-+#>]?(?:[ \t]|\\t)*"""
    rb"""(?:- |(?i:export|set|env|arg|declare -x) |-e |Environment=)?\Z"""
)
_QUERY_START = lazy_pattern(rb"(?:[?&#]|\\u0026|&amp;)\Z")
_NEXT_SETTING = lazy_pattern(rb";(?=[A-Za-z][\w ]*=|\Z)|&(?=\w+=)")
_END_INLINE = lazy_pattern(rb"[<>;,)\]}]|&(?=[\w;.-]+=|\Z)")
_END_IN_QUERY = lazy_pattern(rb"[&#<>;]|[,.)\]}]+\Z")
_ELEMENT_TEXT = lazy_pattern(
    rb"%b*+((?<=CDATA\[)[^\n]{1,512}?(?=\]\]>)|[^<\n]{1,16000}?)(?:\]\]>)?%b*+<\\?/" % (SPACE, SPACE)
)
_COOKIE = lazy_pattern(rb"""([\w.$%-]+)=(?:\\*")?([^\s;,"'\\]*)(?:\\*"(?=;))?(; ?)?""")

_PAIR_NAME = lazy_pattern(
    rb"""(?i:name|key|id|label|variable|field|header)(?:%b)? *[:=>] *(?:%b)?[\w./@-]*\Z|variable \\*"\Z"""
    % (QUOTE, QUOTE)
)
_VALUE_KEY = rb"(?i:(?:parameter|option|output|string_?)?value|string|content|default|val)"
_PAIR_VALUE = lazy_pattern(
    rb"(?:%b)?(?:</\w+>)?(?:[,{]|%b)*+(?:<|%b)?%b(?:%b)? *(?:[:=]|(>))" % (QUOTE, SPACE, QUOTE, _VALUE_KEY, QUOTE)
)
_VALUE_ATTRIBUTE = lazy_pattern(rb"<[^<>]*?\s(?:value|content)=")
_TAG_END = lazy_pattern(rb"[^<>]{0,256}+(?<!/)>")
_VALUE_MEMBER = lazy_pattern(rf"{_VALUE_KEY.decode()}|raw|computed|\$bytes")
_PAGING = lazy_pattern(rb"(?i)next|page|paging|cursor|more|offset|logprob|marker|continu")
_LOGIN = lazy_pattern(rb"(?i)expir|token_?type|refresh|scope|user|login|auth|ttl|issued|permission|revoked|api|secret")
_SIGNS = lazy_pattern(rb"[!@#$^~]")  # which a password may have, and an expression has not
_PHRASE = lazy_pattern(rb"[a-z]+(?: [a-z]+){2,30}")
_PATH_BYTES = (string.ascii_letters + string.digits + "_./@-").encode()
_AFTER_CELL = lazy_pattern(rb'(?:[,;\t]|\\t|\| +)\\*"?(?:\w+ )?\Z')
_NAME_IN_PATH = lazy_pattern(r"(api|access|auth)?[_-]?([kK]ey|[tT]oken)|secret|reset-password")
_FARTHEST_VALUE = 4096  # from its name, in a pair
_ENCODED_TWICE = lazy_pattern(rb"(?:[\w.~-]|%(?!26|23)[0-9A-Fa-f]{2})++")
_LONG_WORD = lazy_pattern(rb"(?:\W|\\[nt]|CDATA){0,24}[\w+/%.~-]{16}")
_PATH_STEP = lazy_pattern(rb"[\w-]+")
_OPENING_QUOTE = lazy_pattern(rb'\s*"')
_BRACED = lazy_pattern(rb"""\{([^\s{}"]*[;\d][^\s{}"]*)\}(?=[;"'\\\s]|\Z)""")
_END_OF_PAIR = lazy_pattern(rb"""\\*["']\s*[)\]]""")


class LabelReader:
    """Finds the values of the credentials' names in one piece of data."""

    def __init__(self, documents: Documents) -> None:
        self._documents, self._data = documents, documents.data
        self._last_name = -1

    def read(self, at: int) -> Iterator[Finding] | tuple[()]:
        """Yield the values that belong to the name which goes on at `at`, if it is a credential's."""
        data = self._data
        if at <= self._last_name or not (join := _JOIN.match(data, at)):
            return ()
        self._last_name = end = join.start("end")
        start = end - _NAME_REVERSED.match(data[max(end - 96, 0) : end][::-1]).end()  # type: ignore[union-attr]
        if data[start - 1 : start] == b"\\" and (escape := _ESCAPE_BEFORE_NAME.match(data, start)):
            start = escape.end()
        elif data[start - 1 : start] == b"%" and data.startswith((b"3F", b"26"), start):
            start += 2
        name = data[start:end].decode()
        if name.lower() in ("key", "token", "secret", "phrase") and (
            word := _WORD_BEFORE.search(data, max(start - 16, 0), start)
        ):
            name = f"{word[1].decode()} {name}"  # as in `API key:`
            start = word.start(1)
        label = label_of(name)
        if label is Label.UNCLEAR and name.islower() and "_" not in name and not _LONG_WORD.match(data, join.end()):
            return ()  # as for nearly every `key` in prose and code
        return self._values(label, name, start, join) if label else ()

    def _values(self, label: Label, name: str, start: int, join: re.Match[bytes]) -> Iterator[Finding]:
        data, kind, at = self._data, join.lastgroup, join.end()
        before = data[max(start - 48, 0) : start]
        if kind == "assign":
            yield from self._assigned(label, name, before, join)
        elif kind == "element" and not join["close"]:
            if before.endswith((b"<", b":")) and (text := _ELEMENT_TEXT.match(data, at)):
                yield from self._judged(label, name, *text.span(1), Syntax.LITERAL)
        elif kind == "call":
            is_setter = re.search(r"(?i)(set|with)\w*$", name)
            yield from self._value_at(label, name, at, None, at_most=Syntax.LITERAL if is_setter else Syntax.NEARBY)
        elif kind == "path":
            if before.endswith(b"/") and _NAME_IN_PATH.fullmatch(name) and (step := _PATH_STEP.match(data, at)):
                is_key = label is Label.CREDENTIAL or is_mixed_case_key(step[0].decode(), 16)
                yield from self._judged(Label.LIKELY, name, *step.span(), Syntax.INLINE) if is_key else ()
        elif before.rstrip(_PATH_BYTES).rstrip(b" \\\"'").endswith(
            (b":", b"=", b">", b"variable")
        ) and _PAIR_NAME.search(before):
            yield from self._in_pair(label, name, start, join.start("end"))
        elif kind == "prose" and name.lower() not in ("pass", "pw", "auth", "pat", "bearer"):
            syntax = self._syntax_after_space(name, before, at)
            yield from self._value_at(label, name, at, syntax, at_most=syntax)
        elif kind == "listed":
            yield from self._listed(label, name, start, before, join)

    def _syntax_after_space(self, name: str, before: bytes, at: int) -> Syntax:
        """Return the syntax of `password VALUE`: that of SQL, of an option or a directive, or of prose."""
        data = self._data
        if name.lower() == "password":
            is_sql = data.startswith(b"'", at) and re.search(rb"(?i)(with|login|encrypted|user \S+) \Z", before)
            if is_sql:
                return Syntax.LITERAL
        word = _BARE_IN_LINE.match(data, at)
        is_directive = word and _LINE_END.match(data, word.end()) and _LINE_START.search(before)
        return Syntax.INLINE if name.startswith("-") or is_directive else Syntax.NEARBY

    def _assigned(self, label: Label, name: str, before: bytes, join: re.Match[bytes]) -> Iterator[Finding]:
        data, at, sign = self._data, join.end(), join["assign"]
        is_member = sign.endswith(b":") and (join["close"] or b"").endswith((b'"', b"'"))
        if is_member and (members := self._documents.object_at(at)) is not None:
            yield from self._members(label, name, members)
            return
        if is_member and name.lower() in ("token", "key") and not name.isupper():
            yield from self._bare_member(name, at)
            return
        if is_member and join["close"] == b'"' and " " not in name and secrecy(name) is Secrecy.CERTAIN:
            opening = _OPENING_QUOTE.match(data, at)
            if opening and before.endswith(b'"') and (text := up_to(b'"').match(data, opening.end())):
                yield Finding(*text.span(1), name, unescaped(text[1]), Clue.FIELD)
                return
        if sign == b":" and before.endswith(b":") and not data.startswith(b" ", at):
            return  # a part of a longer name, such as an ARN
        if sign.startswith(b"%"):  # a URL within a URL
            value = _ENCODED_TWICE.match(data, at)
            yield from self._judged(label, name, *value.span(), Syntax.QUERY) if value else ()
            return
        if sign == b":" and before.endswith(b"${") and data.startswith((b"-", b"="), at):
            at += 1  # a shell's default value
        if is_member:
            syntax = None  # null, a number or an expression
        elif sign == b"=" and _QUERY_START.search(before):
            syntax = Syntax.QUERY
            link = re.split(rb"[\s,{]\\*[\"']|\n", data[max(at - 400, 0) : at])[-2:]
            if label is not Label.PASSWORD and name.lower() in ("token", "key") and _PAGING.search(b"".join(link)):
                return
        elif sign == b"=" and not data.startswith(b" ", at) and before.rstrip(b" ").endswith(b";"):
            syntax = Syntax.ENVIRONMENT
        elif _LINE_START.search(before):
            is_shell = sign == b"=" and not data.startswith(b" ", at) and (name.isupper() or not before.endswith(b" "))
            syntax = Syntax.ENVIRONMENT if is_shell else Syntax.LINE
        else:
            syntax = Syntax.INLINE
        yield from self._value_at(label, name, at, syntax, is_equation=sign.endswith(b"="))

    def _bare_member(self, name: str, at: int) -> Iterator[Finding]:
        """In JSON a `token` or a `key` is as often a cursor or an id, so the fields beside it decide."""
        for found in self._value_at(Label.LIKELY, name, at, None):
            if found.credible:
                near = (
                    self._data[max(at - 200, 0) : at].rpartition(b"{")[2]
                    + self._data[found.end : found.end + 200].partition(b"}")[0]
                )
                keys = b" ".join(re.findall(rb"""([\w-]+)\\*["'] ?:""", near))
                is_key, is_login = is_mixed_case_key(found.value, 20), bool(_LOGIN.search(keys))
                is_long = len(found.value) >= 32
                credible = (is_key or is_login or is_long) if name.lower() == "token" else (is_key and is_login)
                yield found._replace(credible=credible and not _PAGING.search(keys))

    def _value_at(
        self,
        label: Label,
        name: str,
        at: int,
        if_bare: Syntax | None,
        *,
        at_most: Syntax = Syntax.LITERAL,
        is_equation: bool = False,
    ) -> Iterator[Finding]:
        """Yield the value that begins at `at`, or each of a list. `if_bare` is the syntax of one with no quotes."""
        data = self._data
        lead = _BEFORE_VALUE.match(data, at)
        assert lead  # every part of it is optional
        at, quote = lead.end(), lead["quote"]
        is_list = bool(lead["item"] or (lead["list"] or b"").startswith(b"["))
        if lead["list"] and not quote:
            return
        while True:
            if quote:
                span = self._in_quotes(at, quote)
                syntax = Syntax.NEARBY if is_list or quote == b"`" else at_most
            elif if_bare is None:
                return
            elif label is Label.COOKIES:
                span, syntax = (at, words.end()) if (words := _WORDS.match(data, at)) else None, if_bare
            else:
                span, syntax = self._bare(at, Syntax.NEARBY if is_list else if_bare, is_equation=is_equation)
            if span is None:
                return
            if (
                quote
                and is_equation
                and label is not Label.PASSWORD
                and data[slice(*span)].translate(None, b"_-/").isalpha()
            ):
                syntax = Syntax.NEARBY  # in code, plain words there name a header or a variable
            yield from self._judged(label, name, *span, syntax, depth_of(quote or b'"'))
            if not is_list or not (following := _NEXT_ITEM.match(data, span[1])):
                return
            at, quote = following.end(), following[1]

    def _in_quotes(self, at: int, quote: bytes) -> tuple[int, int] | None:
        text = up_to(quote).match(self._data, at, at + 16000)
        # In `input("Password: ") + "…"` the quote closes a string. So it does in {"a":"password:","b":1}.
        if (
            not text
            or re.match(rb"\s*[,:)\]}]|\s+[+%.]|[+.;]\s", text[1] + b" ")
            or (quote != b'"' and b'","' in text[1])
        ):
            return None
        return text.span(1)

    def _bare(self, at: int, syntax: Syntax, *, is_equation: bool) -> tuple[tuple[int, int] | None, Syntax]:
        data = self._data
        if syntax is Syntax.ENVIRONMENT and (braced := _BRACED.match(data, at)):
            return braced.span(1), syntax  # as ODBC quotes a value
        value_at = scheme.end() if (scheme := _SCHEME.match(data, at)) else at
        if syntax in (Syntax.ENVIRONMENT, Syntax.LINE) and (word := _BARE_IN_LINE.match(data, value_at)):
            text = word[0].rstrip(b"'`")
            if is_equation and (cut := _NEXT_SETTING.search(text)):
                return (at, value_at + cut.start()), syntax
            is_code = text.endswith((b",", b";", b":")) or (
                text.endswith((b")", b"]", b"}")) and not _SIGNS.search(text)
            )
            if _LINE_END.match(data, word.end()) and not is_code:
                is_variable = is_equation and syntax is Syntax.LINE and re.fullmatch(rb"[A-Za-z_]+", text)
                return (at, value_at + len(text)), Syntax.INLINE if is_variable else syntax
            if (phrase := _PHRASE.match(data, at)) and not scheme and _LINE_END.match(data, phrase.end()):
                return phrase.span(), syntax
            syntax = Syntax.INLINE
        if not (word := _BARE.match(data, value_at)):
            return None, syntax
        cut = (_END_IN_QUERY if syntax is Syntax.QUERY else _END_INLINE).search(word[0])
        kept = word[0][: cut.start()] if cut else word[0]
        return (at, value_at + len(kept.rstrip(b".:*") if syntax is not Syntax.QUERY else kept)), syntax

    def _judged(
        self, label: Label, name: str, start: int, end: int, syntax: Syntax, depth: int = 1
    ) -> Iterator[Finding]:
        data = self._data
        if label is Label.COOKIES:
            yield from self._cookies(name, start, end)
            return
        if label is Label.STORED and syntax is Syntax.LITERAL:
            yield from stored_value(self._documents, name, start, end, is_base64=name.lower().endswith("binary"))
            return
        if label is not Label.PASSWORD and (scheme := _SCHEME.match(data, start, end)):
            start, label, syntax = scheme.end(), Label.CREDENTIAL, Syntax.INLINE
            value = unescaped(data[start:end], depth)
            yield Finding(start, end, name, value, Clue.LABEL, is_bearer_token(value))
            return
        value = unescaped(data[start:end], depth)
        if syntax is Syntax.QUERY:
            value = unquote(value)
        if value:
            yield Finding(start, end, name, value, Clue.LABEL, is_credential(label, name, value, syntax))

    def _cookies(self, name: str, at: int, end: int) -> Iterator[Finding]:
        while pair := _COOKIE.match(self._data, at, end):
            cookie, value = pair[1].decode(), pair[2].decode(errors="replace")
            is_real = len(value) >= 8 and is_credential(Label.CREDENTIAL, cookie, value, Syntax.INLINE)
            if is_real and is_session_cookie(cookie, value):
                yield Finding(*pair.span(2), cookie, value, Clue.LABEL)
            if not pair[3] or name.lower().startswith("set"):
                return
            at = pair.end()

    def _in_pair(self, label: Label, name: str, start: int, end: int) -> Iterator[Finding]:
        """For a name that is itself a value, as in `name: DB_PASSWORD` beside `value: …`."""
        data = self._data
        if label is Label.UNCLEAR and not name.isupper() and name.lower() == "key":
            return
        if follows := _PAIR_VALUE.match(data, end):
            if not follows[1]:
                is_line = re.search(LINE_BREAK, follows[0])
                yield from self._value_at(label, name, follows.end(), Syntax.ENVIRONMENT if is_line else Syntax.INLINE)
            elif text := _ELEMENT_TEXT.match(data, follows.end()):
                yield from self._judged(label, name, *text.span(1), Syntax.LITERAL)
            return
        near = max(start - 256, 0)
        tag = data.rfind(b"<", near, start)
        if tag >= 0 and b">" not in data[tag:start]:
            if attribute := _VALUE_ATTRIBUTE.match(data, tag, end + 512):
                yield from self._value_at(label, name, attribute.end(), None)
            elif (tag_end := _TAG_END.match(data, end)) and (text := _ELEMENT_TEXT.match(data, tag_end.end())):
                yield from self._judged(label, name, *text.span(1), Syntax.NEARBY)  # as often a translation
            return
        yield from self._members(label, name, self._documents.around(start, _FARTHEST_VALUE))

    def _members(self, label: Label, name: str, members: list[Member]) -> Iterator[Finding]:
        for member in members:
            if _VALUE_MEMBER.fullmatch(member.path):
                yield from self._judged(
                    label, name, member.start, member.end, Syntax.LITERAL, self._documents.depth_at(member.start)
                )

    def _listed(self, label: Label, name: str, start: int, before: bytes, join: re.Match[bytes]) -> Iterator[Finding]:
        """For `("password", "…")`, `["--token", "…"]`, and a table's row or column."""
        data, sign = self._data, join["listed"].strip(b" ")
        is_option = name.startswith("--")
        if sign == b"," and join["close"] and (is_option or before.rstrip(b"\\\"'b \n").endswith((b"(", b"["))):
            syntax = Syntax.INLINE if is_option or name.isupper() else Syntax.NEARBY
            values = self._value_at(label, name, join.end(), None, at_most=syntax)
            yield from (found for found in values if is_option or _END_OF_PAIR.match(data, found.end))
        if sign == b"|":
            yield from self._value_at(label, name, join.end(), Syntax.NEARBY, at_most=Syntax.NEARBY)
        is_heading = sign in (b"|", b"\t", b"\\t") or (sign in (b",", b";") and not data.startswith(b" ", join.end()))
        if (is_heading or _AFTER_CELL.search(before[-12:])) and label not in (Label.UNCLEAR, Label.COOKIES):
            for cell in cells_below(data, start):
                yield from self._judged(label, name, *cell, Syntax.INLINE)


def is_bearer_token(value: str) -> bool:
    """Return whether the word after a scheme such as `Bearer` is a token, and no sample or word of a sentence."""
    if MARK in value or is_example(value) or not re.fullmatch(r"[\w.~+/=:|!%-]{8,}", value):
        return False
    return is_credential(Label.CREDENTIAL, "token", value, Syntax.INLINE) or bool(
        re.fullmatch(r"[A-Za-z\d]+={1,2}", value)
    )
