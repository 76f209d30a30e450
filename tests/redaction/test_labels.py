"""Secrets that only a label gives away, and ordinary data under the same labels."""

import json
import os

import httpx
import pytest

import softprobe_otel as sp
from softprobe_otel.redaction.scrubber import Scrubber
from softprobe_otel.redaction.secret_names import is_secret_variable
from softprobe_otel.redaction.secrets import Secrets
from softprobe_otel.tape.fields import Fields
from support.leaks import assert_absent

KEY = "Zq7Lm2Xv9Rt4Kp8Wd3Hn6"
CLAIMS = "eyJhbGciOiJIUzI1NiIsInR5cCI6IkpXVCJ9.eyJzdWIiOiJ6b2UifQ."

LABELLED = [
    *(
        (text, KEY)
        for text in (
            "HOME=/home/zoe\nBILLING_API_KEY=@\nLANG=C",
            'declare -x GITHUB_PAT="@"',
            "HOME=/\nCRM_TOKEN=@",
            ".env:3:STRIPE_SECRET=@",
            "db:\n  password: @\n",
            "aws_secret_access_key = @",
            "client = Client(api_key='@')",
            "environ({'HOME': '/', 'SLACK_TOKEN': '@'})",
            '{"env": {"NOTION_TOKEN": "@"}}',
            '{"access_token": "@", "expires_in": 60}',
            "> Authorization: Bearer @\r\n",
            "{b'x-api-key': b'@'}",
            "<SessionToken>@</SessionToken>",
            "Server=db;User Id=sa;Password=@;",
            "deploy --token @ --force",
            "Command '['deploy', '--api-key=@']' failed",
            "GET /a?page=2&access_token=@&b=1",
            '{"id": "we_1", "secret": "@"}',
            "AccountName=shop;AccountKey=@;EndpointSuffix=core",
        )
    ),
    ("DB_PASSWORD=@\n", "correct-horse-battery"),
    ("DB_PASSWORD=@\n", "p&ss#w0rd;x"),
    ("psql --password @ shop", "hunter2!"),
    ("login(password='@')", "Tr0ub4dor&3"),
    ("https://hooks.slack.com/services/T01/B02/@", KEY + "abc"),
    (CLAIMS + "@", KEY * 2),
    ("first line\n@", "sk-proj-" + KEY * 2),
]

ORDINARY = [
    "api_key = settings.OPENAI_API_KEY\npassword = getpass()\nclient(api_key=api_key, access_token=access_token_v2)",
    "def sign(private_key: Ed25519PrivateKey, password: bytes32 = None): ...",
    "API_KEY=os.environ['API_KEY']\nSECRET_KEY=settings.SECRET\n    TOKEN=DEFAULT_TOKEN,\nPASSWORD=${DB_PASSWORD}",
    "export OPENAI_API_KEY=your-key-here\nGITHUB_TOKEN=<token>\nAPI_KEY=sk-...\nHF_TOKEN=xxxxxxxxxxxx",
    "curl -H 'Authorization: Bearer $TOKEN' 'https://api.example/v1?api_key=YOUR_API_KEY'",
    "--password PASSWORD  the password to use\n--token string  a token\n--api-key <key>",
    "Password: at least 8 characters. Authorization: required. The secret: patience.",
    "password: ${{ secrets.DB_PASSWORD }}\nkey: v1-deps-4f9a8b7c6d5e4f3a\napi_key: !env OPENAI_API_KEY",
    "SORT_KEY=created_at_2027\nISSUE_KEY=PROJ-1234\nTOKEN_ENCODING=cl100k_base\nPWD=/home/zoe/app2",
    "<Key>reports/4f9a8b7c6d5e4f3a.csv</Key><NextToken>Zq7Lm2Xv9Rt4Kp8Wd3Hn6</NextToken>",
    json.dumps({"token": KEY, "nextPageToken": KEY, "key": KEY, "signature": KEY, "idempotency_key": KEY}),
    json.dumps({"authorization": "approved", "prior_authorization": "PA-2027-0042", "password": "required"}),
]


def scrubbed(text):
    return Scrubber(Secrets(Fields([]))).scrub_text(text)


@pytest.mark.parametrize("spell", [str, json.dumps])
@pytest.mark.parametrize(("text", "secret"), LABELLED)
def test_a_label_gives_a_secret_away(text, secret, spell):
    before, after = spell(text).split("@")
    result = scrubbed(before + secret + after)
    assert result.startswith(before + "__secret_")
    assert result.endswith("__" + after)


@pytest.mark.parametrize("spell", [str, json.dumps])
@pytest.mark.parametrize("text", ORDINARY)
def test_source_code_documentation_and_ids_are_left_alone(text, spell):
    assert scrubbed(spell(text)) == spell(text)


def test_what_a_tool_prints_stays_off_the_tape_when_it_is_passed_on(world, round_trip, tape):
    def agent():
        first = httpx.post(world.url, content=f"is {KEY} right?", verify=False).json()["mark"]
        output = sp.wrap_tool_call(operation="shell", args=["cat .env"], fn=lambda: f"A=1\nCRM_TOKEN={KEY}\n")
        return first, httpx.post(world.url, json={"output": output}, verify=False).json()["mark"]

    recorded, replayed = round_trip(agent)
    assert replayed == recorded
    assert_absent(tape, KEY)


@pytest.mark.parametrize("sent", [{"headers": {"X-Shop-Token": KEY}}, {"params": {"key": KEY}}], ids=str)
def test_the_echo_of_what_may_be_a_credential_is_off_the_tape_and_back_on_replay(sent, world, round_trip, tape):
    world.route("/")(lambda exchange: exchange.reply([exchange.path, exchange.headers["X-Shop-Token"]]))
    recorded, replayed = round_trip(lambda: httpx.get(world.url, **sent, verify=False).text)
    assert KEY in recorded
    assert replayed == recorded
    assert_absent(tape, KEY)


@pytest.mark.parametrize("source", ["remote", "webhook", "form", "signed"])
def test_more_places_that_hold_a_credential(source, world, round_trip, tape, monkeypatch):
    monkeypatch.setenv("ALERT_WEBHOOK_URL", f"{world.url}/hooks/{KEY if source == 'webhook' else 'none'}")
    world.route("/login")(lambda exchange: exchange.reply([CLAIMS + KEY * 2]))

    def agent():
        sent = {"remote": {"json": [f"https://{KEY}@git.example/a"]}, "form": {"data": {"pwd": KEY}}}.get(source, {})
        if source == "signed":
            sent = {"headers": {"Authorization": "Bearer " + httpx.get(world.url + "/login", verify=False).json()[0]}}
        return httpx.post(os.environ["ALERT_WEBHOOK_URL"], **sent, verify=False).json()["mark"]

    recorded, replayed = round_trip(agent)
    assert replayed == recorded
    assert_absent(tape, KEY)


def test_a_miss_does_not_show_a_secret_that_the_recording_learnt_later(tape):
    def agent(question):
        sp.wrap_tool_call(operation="ask", args=[f"{question} {KEY}"], fn=lambda: None)
        sp.wrap_tool_call(operation="use", args=[{"api_key": KEY}], fn=lambda: None)

    with sp.episode(tape):
        agent("is this it?")
    with pytest.raises(sp.ReplayMissError, match="or this") as raised, sp.episode(tape):
        agent("or this?")
    assert KEY not in str(raised.value) + repr(raised.value.diagnostic)


def test_the_closure_report_names_a_muted_call_without_a_key_that_was_just_set(world, tape, tmp_path, monkeypatch):
    with sp.episode(tape, mute="http:127.0.0.1", closure=tmp_path / "closure.json"):
        monkeypatch.setenv("BOT_TOKEN", KEY)
        httpx.get(f"{world.url}/bot{KEY}/send", verify=False)
    assert "/bot__secret_env_BOT_TOKEN__/send" in (tmp_path / "closure.json").read_text()


def test_a_short_secret_does_not_count_inside_a_digest():
    secrets = Secrets(Fields([]))
    secrets.adopt("abc123", "__secret_a__")
    digest = "9f86d081884c7d65abc123a0c55ad015a3bf4f1b"
    assert secrets.scrub_text(f"{digest} -pabc123") == f"{digest} -p__secret_a__"


@pytest.mark.parametrize(
    ("operation", "field", "recorded", "replayed"),
    [
        ("set_claim", "authorization", "approved", "denied"),
        ("set_claim", "prior_authorization", "PA-2027-0042", "PA-2027-0043"),
        ("check_password_strength", "password", "Tr0ub4dor&3", "abc"),
        ("reset", "new_password", "Tr0ub4dor&3", "abc"),
        ("revoke_token", "access_token", KEY, KEY[::-1]),
        ("translate", "password", "Enter your password", "Forgot your password?"),
        ("add_shortcut", "access_key", "s", "k"),
    ],
)
def test_a_field_that_is_the_subject_of_a_call_must_be_the_same(operation, field, recorded, replayed, tape):
    def ask(value):
        return sp.wrap_tool_call(operation=operation, args=[{field: value}], fn=lambda: len(value))

    with sp.episode(tape):
        ask(recorded)
    with sp.episode(tape):
        assert ask(recorded) == len(recorded)
    with pytest.raises(sp.ReplayMissError), sp.episode(tape):
        ask(replayed)


@pytest.mark.parametrize("body", ["json", "data"])
def test_so_must_one_that_the_url_asks_about(body, world, tape):
    def ask(password):
        return httpx.post(world.url + "/password/strength", **{body: {"password": password}}, verify=False)

    with sp.episode(tape):
        ask("Tr0ub4dor&3")
    with world.unreached(), pytest.raises(sp.ReplayMissError), sp.episode(tape):
        ask("letmein1")


def test_a_variable_that_names_a_thing_counts_in_a_request(tape, monkeypatch):
    def agent():
        return sp.wrap_tool_call(operation="read", args=[os.environ["JIRA_KEY"]], fn=lambda: "open")

    monkeypatch.setenv("JIRA_KEY", "PROJ-1234")
    with sp.episode(tape):
        agent()
    monkeypatch.setenv("JIRA_KEY", "PROJ-5678")
    with pytest.raises(sp.ReplayMissError), sp.episode(tape):
        agent()
    assert not is_secret_variable("STORAGE_KEY", "user-preferences")
    assert is_secret_variable("STORAGE_KEY", KEY)
