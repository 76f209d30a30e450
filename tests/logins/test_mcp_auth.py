"""Each of the MCP SDK's auth classes says whom it speaks for, and says the same each time that it is made."""

import contextlib
import functools

import pytest

from softprobe_instrumentors.mcp.auth import identity_of
from softprobe_instrumentors.mcp.stored_tokens import StoredTokens

oauth = pytest.importorskip("mcp.client.oauth")
URL = "https://desk.example/mcp"


class FileStorage:
    def __init__(self, path):
        self.path = path
        self.fetched = object()


async def token_of(who, *_):
    return who


def in_closure(who):
    async def token():
        return who

    return token


def makers():
    from mcp.client.auth import OAuthClientProvider
    from mcp.client.auth.extensions import client_credentials, identity_assertion
    from mcp.shared.auth import OAuthClientMetadata

    metadata, store = OAuthClientMetadata(redirect_uris=["http://localhost/back"]), FileStorage("tokens")
    app = oauth.OAuthApp("shop", store=oauth.InMemoryOAuthStore())
    login = {"issuer": "https://desk.example"}
    return {
        "bearer": oauth.BearerAuth,
        "bearer from a closure": lambda who: oauth.BearerAuth(in_closure(who)),
        "bearer from a partial": lambda who: oauth.BearerAuth(functools.partial(token_of, who)),
        "client": lambda who: oauth.ClientCredentialsAuth(URL, client_id=who, client_secret="s", scopes=[], **login),
        "secret": lambda who: oauth.ClientCredentialsAuth(URL, client_id="c", client_secret=who, scopes=[], **login),
        "user": lambda who: app.auth(URL, user_id=who),
        "account": lambda who: app.auth(URL, user_id="one", account=who),
        "browser": lambda who: oauth.BrowserAuth("shop", store=FileStorage(who)),
        "provider": lambda who: OAuthClientProvider(URL, metadata, FileStorage(who)),
        "client provider": lambda who: client_credentials.ClientCredentialsOAuthProvider(URL, store, who, "s", **login),
        "key provider": lambda who: client_credentials.PrivateKeyJWTOAuthProvider(URL, store, who, token_of, **login),
        "assertion provider": lambda who: identity_assertion.IdentityAssertionOAuthProvider(
            URL, store, "c", "s", assertion_provider=functools.partial(token_of, who), **login
        ),
    }


@pytest.mark.filterwarnings("ignore")  # the older providers are deprecated
def test_users_are_told_apart():
    for name, make in makers().items():
        assert identity_of(make("ann")) == identity_of(make("ann")) != identity_of(make("bob")), name


@pytest.mark.filterwarnings("ignore")
def test_what_a_login_has_fetched_does_not_count():
    from mcp.shared.auth import OAuthClientInformationFull, OAuthToken

    before = identity_of(auth := makers()["provider"]("ann"))
    auth.context.current_tokens = OAuthToken(access_token="fetched")
    auth.context.client_info = OAuthClientInformationFull(client_id="registered", redirect_uris=None)
    assert identity_of(auth) == before


current_user = "ann"


async def token_of_current_user():
    return current_user


@pytest.mark.filterwarnings("ignore")
def test_the_sdks_classes_are_told_apart_by_a_stored_token_or_a_global(monkeypatch):
    from mcp.shared.auth import OAuthToken

    def stored(who):
        auth = makers()["provider"]("one file")
        auth.context.storage.tokens = OAuthToken(access_token=who)
        return auth

    def from_global(who):
        monkeypatch.setitem(globals(), "current_user", who)
        return oauth.BearerAuth(token_of_current_user)

    for make in (stored, from_global):
        for who in ("ann", "bob"):
            with contextlib.closing(StoredTokens(auth := make(who))) as tokens:
                assert list(tokens.identity(identity_of(auth)).values()) == [who]
