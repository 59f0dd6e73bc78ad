import html
import json
import logging
import traceback
from urllib.parse import quote

import openai
import pytest

import forkpoint as fp
from forkpoint.backends.remote.dialects import DIALECTS, DialectOverrides
from forkpoint.backends.remote.http.address import Address
from forkpoint.backends.tinker import TinkerBackend
from forkpoint.backends.tinker.sampler import translated_errors
from forkpoint.testing import ToyModel
from tests.support.http_server import Reply
from tests.support.simulated import Simulated, error

KEY = "sk-very-secret"
HI = Simulated(ToyModel.script("Hi"))


def headers_for(url, dialect=None):
    address = Address.parse(url)
    address.authorize(None, {}, DialectOverrides.parse(dialect))
    return address.headers


def test_a_vendors_variable_serves_that_vendor_alone(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert headers_for("https://api.openai.com/v1") == {"authorization": f"Bearer {KEY}"}
    for other in (
        "http://api.openai.com",
        "https://api.openai.com.example",
        "https://api.groq.com",
        "https://api.openai.com@example.invalid",
    ):
        assert KEY not in str(headers_for(other))
    assert headers_for("https://example.invalid/v1", "openai") == {}


@pytest.mark.parametrize("dialect", [it for it in DIALECTS.values() if it.hosts], ids=lambda it: it.name)
def test_each_vendor_is_known_by_its_host(dialect, monkeypatch):
    monkeypatch.setenv(dialect.key_variable, KEY)
    ((name, value),) = headers_for(f"https://{dialect.hosts[0].replace('*', 'mine')}/v1").items()
    assert (name, value) == (
        ("api-key", KEY) if dialect.name == "azure" else ("authorization", f"Bearer {KEY}")
    )


async def test_a_key_never_shows(serve, caplog):
    server, llm = await serve(
        lambda _: error(401, f"Incorrect API key: {KEY}"), api_key=KEY, headers={"X-Token": KEY}
    )
    with caplog.at_level(logging.DEBUG), pytest.raises(fp.BackendError, match="Check the key") as caught:
        await llm.generate("x")
    shown = [*traceback.format_exception(caught.value), repr(llm), repr(llm.backend.settings), caplog.text]
    assert server.requests[0].headers["authorization"] == f"Bearer {KEY}"
    assert KEY not in "".join(shown)


ODD_KEY = "made/up+Test&key0123456789=="
QUOTINGS = {
    "JSON": lambda text: json.dumps({"error": text}).replace("/", "\\/").replace("=", "\\u003D"),
    "JSON in JSON": lambda text: json.dumps({"error": json.dumps({"detail": text}).replace("/", "\\/")}),
    "a URL": lambda text: quote(text, safe=""),
    "HTML": lambda text: html.escape(text).replace("/", "&#x2F;").replace("+", "&#43;"),
    "cut": lambda text: text[:-9] + "...",
}
PLACES = {
    "api_key": lambda url: (url, {"api_key": ODD_KEY}),
    "a header": lambda url: (url, {"headers": {"X-Gate": ODD_KEY}}),
    "a cookie": lambda url: (url, {"headers": {"Cookie": f"id={ODD_KEY}; theme=dark"}}),
    "extra_body": lambda url: (url, {"extra_body": {"upstream": {"api_key": ODD_KEY}}}),
    "a password": lambda url: (url.replace("//", f"//me:{quote(ODD_KEY, safe='')}@"), {}),
    "a query": lambda url: (f"{url}?code={quote(ODD_KEY, safe='')}", {}),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("quoting", QUOTINGS)
async def test_however_it_is_quoted_and_wherever_it_was_put(serve, quoting, place):
    server, _ = await serve(lambda _: Reply(QUOTINGS[quoting](f"Refused {ODD_KEY} today").encode(), 401))
    url, settings = PLACES[place](server.url)
    async with fp.connect(url, model="m", dialect="generic", probe=False, **settings) as llm:
        with pytest.raises(fp.BackendError, match=r"Refused.*\[redacted\]") as caught:
            await llm.generate("x")
    assert "Test" not in str(caught.value)


LONG_KEY = "sk-" + "zx81" * 8


@pytest.mark.parametrize(
    ("target", "settings"),
    [
        (LONG_KEY, {}),
        (f"{LONG_KEY}@127.0.0.1:1/v1", {}),
        (f"http://127.0.0.1:1/v1 {LONG_KEY}", {}),
        ("http://127.0.0.1:1", {"headers": {f"Authorization: Bearer {LONG_KEY}": ""}}),
        ("http://127.0.0.1:1", {"model": LONG_KEY}),
    ],
)
def test_a_key_in_the_wrong_place_is_refused_without_being_shown(target, settings):
    with pytest.raises(fp.ConfigError) as caught:
        fp.connect(target, **settings)
    assert "zx81" not in str(caught.value)


def test_tinkers_errors_are_redacted_too():
    TinkerBackend("org/model", api_key=ODD_KEY)
    with pytest.raises(fp.BackendError) as caught, translated_errors():
        raise ValueError(QUOTINGS["JSON"](ODD_KEY))
    assert "0123456789" not in "".join(traceback.format_exception(caught.value))


async def test_a_key_in_the_path_is_sent_and_not_shown(serve):
    key = "Zx81" * 6
    server, _ = await serve(lambda request: error(401, f"No access to {request.path}"))
    async with fp.connect(server.url.replace("/v1", f"/{key}/v1")) as llm:
        with pytest.raises(fp.BackendError) as caught:
            await llm.generate("x")
    assert server.requests[0].path == f"/{key}/v1/models"
    assert key not in f"{caught.value} {llm!r}"


async def test_credentials_in_a_url_are_used_and_hidden(serve, caplog):
    server, _ = await serve(lambda _: error(401, "no"))
    async with fp.connect(server.url.replace("//", f"//me:{KEY}@")) as llm:
        with caplog.at_level(logging.DEBUG), pytest.raises(fp.BackendError) as caught:
            await llm.generate("x")
    assert server.requests[0].headers["authorization"].startswith("Basic ")
    assert KEY not in f"{caught.value} {llm!r} {caplog.text}"


def test_a_key_in_the_query_is_refused_since_httpx_logs_urls():
    with pytest.raises(fp.ConfigError, match="Use api_key=") as caught:
        fp.connect(f"http://127.0.0.1:1/v1?key={KEY}")
    assert KEY not in str(caught.value)


def test_a_garbled_key_is_refused_without_being_shown():
    with pytest.raises(fp.ConfigError, match="line break") as caught:
        fp.connect("http://127.0.0.1:1", api_key=f"{KEY}\nmore")
    assert KEY not in str(caught.value)


async def test_an_openai_client_lends_its_address_auth_and_headers(serve):
    server, _ = await serve(HI)
    keys = (f"key-{n}" for n in range(100))

    async def fresh_key():
        return next(keys)

    async with openai.AsyncOpenAI(
        base_url=server.url, api_key=fresh_key, default_headers={"X-Team": "a"}
    ) as client:
        async with fp.connect(client) as llm:
            assert (await llm.generate("x")).text == "Hi"
        assert not client.is_closed()
    first, last = server.requests[0].headers, server.requests[-1].headers
    assert (first["authorization"], last["x-team"]) == ("Bearer key-0", "a")
    assert last["authorization"] != first["authorization"]


@pytest.mark.parametrize("deployment", [None, "toy"])
async def test_an_azure_client(serve, deployment):
    server, _ = await serve(
        lambda it: HI(type(it)(it.method, it.path.partition("?")[0], it.headers, it.body))
    )
    endpoint = server.url.removesuffix("/v1")
    client = openai.AsyncAzureOpenAI(
        azure_endpoint=endpoint, azure_deployment=deployment, api_key=KEY, api_version="1"
    )
    async with client, fp.connect(client, model="toy") as llm:
        assert (await llm.generate("x")).text == "Hi"
    (request,) = server.requests
    assert request.path == "/openai/deployments/toy/chat/completions?api-version=1"
    assert (request.headers["api-key"], "max_completion_tokens" in request.body) == (KEY, True)
