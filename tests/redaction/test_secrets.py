import base64
import gzip
import json
import os
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import dotenv
import httpx
import pytest
import requests

import softprobe_otel as sp
from softprobe_otel.tape import codings
from support.leaks import assert_absent
from support.world import token

KEY = "k3y-Planted/0123+456789"
PLAIN = "planted0123456789abcdef"


@pytest.fixture
def client(world):
    world.route("/headers")(lambda exchange: exchange.reply({"seen": dict(exchange.headers), "mark": token()}))
    with httpx.Client(base_url=world.url) as client:
        yield client


PLACES = {
    "bearer": lambda key: {"headers": {"AUTHORIZATION": f"Bearer {key}"}},
    "api key": lambda key: {"headers": {"X-Api-Key": key}},
    "google": lambda key: {"headers": {"x-goog-api-key": key}},
    "cookie": lambda key: {"headers": {"Cookie": f"theme=dark; sid={key}"}},
    "basic": lambda key: {"auth": ("zoe", key)},
    "key as user": lambda key: {"auth": (key, "")},
    "query": lambda key: {"params": {"access_token": key, "page": 2}},
    "form": lambda key: {"data": {"user": "zoe", "client_secret": key}},
    "json": lambda key: {"json": {"config": [{"clientSecret": key}]}},
    "multipart": lambda key: {"data": {"api_key": key}, "files": {"file": b"\xff\x00"}},
    "gzip": lambda key: {
        "content": gzip.compress(json.dumps({"api_key": key}).encode()),
        "headers": {"Content-Encoding": "gzip"},
    },
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("path", ["/echo", "/headers"])
def test_a_hard_coded_credential_stays_off_the_tape_which_replays_under_another(place, path, world, client, tape):
    with sp.episode(tape):
        recorded = client.post(path, **PLACES[place](KEY)).json()
    assert_absent(
        tape, KEY, base64.b64encode(f"zoe:{KEY}".encode()).decode(), base64.b64encode(f"{KEY}:".encode()).decode()
    )
    for key in (KEY, "another-key-9876543210"):
        with world.unreached(), sp.episode(tape, strict=True):
            assert client.post(path, **PLACES[place](key)).json()["mark"] == recorded["mark"]


LOGINS = {
    "form": lambda client, password: client.post("/mark", data={"user": "zoe", "password": password}).json()["mark"],
    "basic": lambda client, password: client.post("/mark", auth=("zoe", password)).json()["mark"],
    "tool": lambda _, password: sp.wrap_tool_call(operation="login", args=[{"password": password}], fn=token),
}


@pytest.mark.parametrize("way", LOGINS)
def test_a_hard_coded_password_answers_for_no_other(way, world, client, tape, monkeypatch):
    with sp.episode(tape):
        recorded = LOGINS[way](client, "open-sesame")
    assert_absent(tape, "open-sesame")
    with world.unreached():
        with pytest.raises(sp.ReplayMissError), sp.episode(tape):
            LOGINS[way](client, "open-barley")
        for _ in ("in the code", "moved to a variable"):
            with sp.episode(tape, strict=True):
                assert LOGINS[way](client, "open-sesame") == recorded
            monkeypatch.setenv("CAVE_PASSWORD", "open-sesame")


@pytest.mark.parametrize("way", LOGINS)
def test_a_password_that_each_run_makes_up_or_is_given_replays_under_another(way, client, round_trip):
    recorded, replayed = round_trip(lambda: LOGINS[way](client, token()[:10]))
    assert replayed == recorded


def test_a_variable_is_scrubbed_everywhere_and_stands_in_for_itself(world, client, tape, monkeypatch):
    def agent():
        key = os.environ["SHOP_API_KEY"]
        with pytest.raises(ValueError, match="bad key"):
            sp.wrap_tool_call(operation="check", args=[f"--key={key}"], fn=lambda: int(f"bad key {key}"))
        return client.post(f"/bot{quote(key, safe='')}/send", json={"prompt": f"my key is {key}"}).json()["mark"]

    monkeypatch.setenv("SHOP_API_KEY", KEY)
    with sp.episode(tape, input={"task": KEY}):
        recorded = agent()
    assert_absent(tape, KEY)
    assert "__secret_env_SHOP_API_KEY__" in tape.read_text()
    for value in ("another-key-9876543210", None):
        monkeypatch.setenv("SHOP_API_KEY", value) if value else monkeypatch.delenv("SHOP_API_KEY")
        with world.unreached(), sp.episode(tape, strict=True):
            assert agent() == recorded
        assert os.environ.get("SHOP_API_KEY") == value


@pytest.mark.parametrize("coding", ["", "gzip", "deflate", "br", "zstd"])
@pytest.mark.parametrize("padding", [10, 5_000_000])
def test_an_echo_is_found_inside_compression_and_across_chunks(coding, padding, world, tape, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", PLAIN)
    packed = b"".join(codings.encode([b" " * padding + f"you sent {PLAIN}!".encode()], coding))
    headers = [("Content-Encoding", coding)] if coding else []
    world.route("/tell")(lambda exchange: exchange.stream([packed[:-12], packed[-12:]], headers))
    with sp.episode(tape):
        assert httpx.get(world.url + "/tell").text.strip() == f"you sent {PLAIN}!"
    assert_absent(tape, PLAIN[:12], PLAIN[-12:])
    with world.unreached(), sp.episode(tape):
        assert httpx.get(world.url + "/tell").text.strip() == "you sent __secret_env_SHOP_TOKEN__!"


def test_a_stream_left_in_mid_secret_keeps_no_part_of_it(world, tape, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", PLAIN)
    world.route("/tell")(lambda exchange: exchange.stream([b"key: " + PLAIN[:-2].encode(), PLAIN[-2:].encode()]))
    with sp.episode(tape), httpx.stream("GET", world.url + "/tell") as response:
        next(response.iter_raw())
    assert_absent(tape, PLAIN[:12])


@pytest.mark.parametrize("field", ["access_token", "token", "session"])
@pytest.mark.parametrize("packed", [False, True])
def test_an_issued_token_stays_off_the_tape_even_if_only_its_use_shows_what_it_is(field, packed, world, client, tape):
    issued = token() + token()

    @world.route("/login")
    def login(exchange):
        body = json.dumps({field: issued}).encode()
        exchange.reply(gzip.compress(body) if packed else body, headers=[("Content-Encoding", "gzip")] * packed)

    def agent():
        given = client.post("/login").json()[field]
        for turn in (1, 2):
            client.post("/chat", json={"messages": ["x" * 5000, f"the tool said {given}"] * turn})
        return client.get("/headers", headers={"Authorization": f"Bearer {given}"}).json()["mark"]

    with sp.episode(tape):
        recorded = agent()
    assert_absent(tape, issued)
    with world.unreached(), sp.episode(tape, strict=True):
        assert agent() == recorded


def test_a_key_that_was_in_a_prompt_before_it_was_used_is_removed_and_still_matches(client, round_trip, tape):
    def agent():
        first = client.post("/chat", json={"prompt": f"Use the key {PLAIN}."}).json()["mark"]
        return first, client.get("/orders", headers={"X-Api-Key": PLAIN}).json()["mark"]

    recorded, replayed = round_trip(agent)
    assert replayed == recorded
    assert_absent(tape, PLAIN)


def test_cookies_are_placeholders_that_keep_sessions_apart(world, tape):
    sessions = {}

    @world.route("/login")
    def login(exchange):
        sessions[sid := token()] = exchange.body.decode()
        exchange.reply("welcome", headers=[("Set-Cookie", f"sid={sid}; Path=/; HttpOnly")])

    world.route("/me")(lambda exchange: exchange.reply(sessions[exchange.headers["Cookie"].removeprefix("sid=")]))

    def visit(users):
        with requests.Session() as one, requests.Session() as other:
            jars = dict(zip(users, (one, other), strict=True))
            for user, jar in jars.items():
                jar.post(world.url + "/login", data=user)
            return {user: jar.get(world.url + "/me").text for user, jar in jars.items()}

    with sp.episode(tape):
        visit(["ann", "bo"])
    assert_absent(tape, *sessions)
    with world.unreached(), sp.episode(tape):
        assert visit(["bo", "ann"]) == {"ann": "ann", "bo": "bo"}


@pytest.mark.slow
def test_two_users_never_get_each_others_answers(world, client, tape):
    def ask(key):
        return client.get("/me", headers={"Authorization": f"Bearer {key}"}).json()["mark"]

    keys = [f"user-key-{number}" for number in range(40)]
    with sp.episode(tape), ThreadPoolExecutor(4) as pool:
        recorded = dict(zip(keys, pool.map(ask, keys), strict=True))
    assert_absent(tape, *keys)
    with world.unreached(), sp.episode(tape, allow_misses=True):
        with pytest.raises(sp.ReplayMissError):
            ask("a-strangers-key-1")
        assert {key: ask(key) for key in reversed(keys)} == recorded


def test_another_users_variable_does_not_take_over(client, tape, monkeypatch):
    monkeypatch.setenv("ANN_TOKEN", "ann-0123456789")
    monkeypatch.setenv("BO_TOKEN", "bo-0123456789")
    with sp.episode(tape):
        client.get("/me", headers={"Authorization": "Bearer ann-0123456789"})
    with pytest.raises(sp.ReplayMissError, match="header:authorization") as raised, sp.episode(tape):
        client.get("/me", headers={"Authorization": "Bearer bo-0123456789"})
    assert "0123456789" not in str(raised.value) + repr(raised.value.diagnostic)


@pytest.mark.parametrize("recorded", [("one-key-0123", "two-key-4567"), ("test", "test")])
@pytest.mark.parametrize("replayed", [("test", "test"), ("new-key-0123", "new-key-4567"), None])
def test_variables_may_share_a_value_in_either_run(recorded, replayed, client, tape, monkeypatch):
    def agent():
        return [
            client.post("/a", content="a test", headers={"Authorization": "Bearer " + os.environ["A_API_KEY"]}).text,
            client.post("/b", content="a test", headers={"X-Api-Key": os.environ["B_API_KEY"]}).text,
        ]

    def use(values):
        for name, value in zip(("A_API_KEY", "B_API_KEY"), values or (None, None), strict=True):
            monkeypatch.setenv(name, value) if value else monkeypatch.delenv(name)

    use(recorded)
    with sp.episode(tape):
        answers = agent()
    use(replayed)
    with sp.episode(tape, strict=True):
        assert agent() == answers


def test_ordinary_data_is_untouched(world, client, round_trip, tape, monkeypatch):
    settings = {"OPENAI_API_KEY": "test", "DB_PASSWORD": "password", "SORT_KEY": "created_at", "MAX_TOKENS": "12345678"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    ordinary = {
        "text": 'a test of created_at, 12345678 and a password: postgres://user:password@db, {"api_key": "YOUR_KEY"}',
        "logprobs": [{"token": "Hello"}, {"token": token()}],
        "next_page_token": token() + token(),
        "errors": {"password": "must not be empty"},
        "schema": {"api_key": {"type": "string"}},
        "key": "risk-assessment-for-the-second-quarter-of-2027",
    }
    world.route("/data")(lambda exchange: exchange.reply(ordinary, headers=[("Set-Cookie", "lang=Hello")]))

    def agent():
        client.cookies.clear()
        page = client.get("/data", headers={"Authorization": "Bearer test"}).json()
        return page, client.get("/data", params={"token": page["next_page_token"], "key": "blue"}).json()

    assert round_trip(agent) == ((ordinary, ordinary),) * 2
    assert list(sp.load_tape(tape).setup.environment) == ["DB_PASSWORD", "OPENAI_API_KEY"]


@pytest.mark.parametrize(
    "value",
    [
        f"postgres://zoe:{PLAIN}@db.example/shop",
        f"https://files.example/a?X-Amz-Signature={PLAIN}&x=1",
        {"nested": [{"refresh_token": PLAIN}]},
        {"headers": {"Authorization": f"Bearer {PLAIN}"}},
        f"here is sk-proj-{PLAIN}{PLAIN}",
        f"-----BEGIN PRIVATE KEY-----\n{PLAIN * 4}\n-----END PRIVATE KEY-----",
        b"\xff" + f"postgres://zoe:{PLAIN}@db".encode(),
    ],
)
def test_secrets_in_tool_arguments_results_and_exceptions(value, round_trip, tape):
    def fail():
        raise LookupError(value)

    def agent():
        given = sp.wrap_tool_call(operation="give", fn=lambda: value)
        sp.wrap_tool_call(operation="take", args=[given], fn=lambda: None)
        sp.wrap_tool_call(operation="take", args=[value], fn=lambda: None)
        with pytest.raises(LookupError):
            sp.wrap_tool_call(operation="fail", fn=fail)
        return type(given)

    assert round_trip(agent) == (type(value),) * 2
    assert_absent(tape, PLAIN)


def test_redact_hides_more_and_the_tape_remembers_it(world, client, round_trip, tape, monkeypatch):
    monkeypatch.setenv("TENANT", "acme corp")
    world.route("/people")(
        lambda exchange: exchange.reply({"ssn": 78051120, "card": "4111-1111"}, headers=[("X-Pin", "p1n")])
    )

    def agent():
        body = {"person": {"born": "1970-02-03"}, "note": f"{os.environ['TENANT']} has card 4242-4242"}
        return client.post("/people", json=body, params={"who": "zoe42"}, headers={"X-Pin": "7q7q"}).status_code

    fields = ["header:X-PIN", "query:who", "json:person.born", "json:ssn", r"text:\b4\d{3}-\d{4}\b", "env:TENANT"]
    assert round_trip(agent, redact=fields) == (200, 200)
    assert_absent(tape, "acme corp", "78051120", "4111-1111", "4242-4242", "1970-02-03", "zoe42", "7q7q", "p1n")


def test_a_key_that_dotenv_loads_later_is_scrubbed_and_wins_for_a_live_call(world, client, tape, tmp_path, monkeypatch):
    def agent():
        dotenv.load_dotenv(tmp_path / ".env")
        return client.get("/headers", headers={"X-Api-Key": os.environ["LATE_API_KEY"]}).json()["seen"]["X-Api-Key"]

    monkeypatch.setenv("LATE_API_KEY", "")
    monkeypatch.delenv("LATE_API_KEY")
    (tmp_path / ".env").write_text(f"LATE_API_KEY={PLAIN}")
    only = ["httpx", "dotenv"]
    with sp.episode(tape, instrument=only):
        agent()
    assert_absent(tape, PLAIN)
    del os.environ["LATE_API_KEY"]
    with sp.episode(tape, live="http:127.0.0.1", instrument=only):
        assert agent() == PLAIN
    del os.environ["LATE_API_KEY"]
    (tmp_path / ".env").unlink()
    with world.unreached(), pytest.raises(sp.ReplayMissError, match="needs LATE_API_KEY, which is not set"):  # noqa: SIM117
        with sp.episode(tape, live="http:127.0.0.1", instrument=only):
            agent()


def test_a_tape_cannot_set_a_variable_that_steers_the_interpreter(tape):
    memory = sp.empty_tape()
    with sp.episode(memory):
        pass
    names = ["PYTHONSTARTUP", "LD_PRELOAD", "HTTPS_PROXY", "SOFTPROBE_PUBLIC_KEY"]
    memory.setup.redact = ["env:*"]
    memory.setup.environment = dict.fromkeys(names, "__secret_env_X__") | {"SOME_API_KEY": "/chosen/value"}
    with sp.episode(memory):
        assert not os.environ.keys() & memory.setup.environment.keys()


@pytest.mark.parametrize("pattern", ["open sesame", r"\bopen\ sesame\b|acme\.internal"])
def test_a_redact_that_spells_out_its_secret_does_not_put_it_on_the_tape(pattern, client, round_trip, tape):
    recorded, replayed = round_trip(
        lambda: client.post("/chat", json={"say": "(open sesame)"}).json()["mark"], redact=f"text:{pattern}"
    )
    assert replayed == recorded
    assert_absent(tape, "sesame", "acme")


def test_an_echoed_cookie_or_short_password_is_scrubbed_but_a_time_zone_is_not(client, round_trip, tape):
    def agent():
        headers = {"Cookie": "sid=planted-cookie; zone=Europe/Berlin"}
        body = {"password": "hunter2", "city": "Europe/Berlin"}
        client.get("/headers", headers=headers)
        return client.post("/echo", headers=headers, json=body).json()["body"]

    assert "Europe/Berlin" in round_trip(agent)[1]
    assert_absent(tape, "planted-cookie", "hunter2")


@pytest.mark.parametrize("when", ["record", "replay"])
def test_a_redacted_field_is_a_credential_like_any_other(when, client, tape):
    def agent(pin):
        return client.post("/door", headers={"X-Pin": pin}, json={"pin": pin}).json()["mark"]

    fields = {"redact": ["header:x-pin", "json:pin"]}
    with sp.episode(tape, **fields if when == "record" else {}):
        recorded = agent("first-pin-1")
    with sp.episode(tape, **fields):
        assert agent("other-pin-2" if when == "record" else "first-pin-1") == recorded
