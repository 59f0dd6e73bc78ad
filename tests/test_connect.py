import asyncio
import importlib.metadata
import importlib.util
import sys
import threading
from pathlib import Path

import httpx
import pytest

import forkpoint as fp
from forkpoint.client import specs
from forkpoint.openai_api import Limits
from forkpoint.testing import ToyBackend, ToyModel
from tests.support.agents import served
from tests.support.helpers import constant, toy
from tests.support.simulated import Simulated

CONFIG = """
default = "dev"

[profiles.dev]
backend = "local:org/small"
strategy = "entropy"
dtype = "bfloat16"

[profiles.prod]
backend = "http://127.0.0.1:1/v1"
model = "from-file"
api_key_env = "PROD_KEY"
strategy = ["diverse", { name = "entropy", top_k = 5 }]
"""
HI = ToyModel.script("Hi", " there")


def key_of(llm):
    return llm.backend._endpoint.address.headers["authorization"].removeprefix("Bearer ")


def test_with_nothing_it_takes_a_small_local_model():
    assert fp.connect().backend.model == "HuggingFaceTB/SmolLM2-360M-Instruct"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_default_profile(encoding):
    Path("forkpoint.toml").write_text(CONFIG, encoding, newline="\r\n")
    llm = fp.connect()
    assert (llm.backend.model, llm.backend.settings.dtype, llm.strategy) == (
        "org/small",
        "bfloat16",
        "entropy",
    )


def test_arguments_beat_variables_which_beat_the_file(monkeypatch):
    Path("elsewhere.toml").write_text(CONFIG)
    for name, value in {
        "FORKPOINT_CONFIG": "elsewhere.toml",
        "FORKPOINT_BACKEND": "prod",
        "PROD_KEY": "file",
    }.items():
        monkeypatch.setenv(name, value)
    llm = fp.connect()
    assert (llm.backend.model, key_of(llm), llm.strategy[0]) == ("from-file", "file", "diverse")

    monkeypatch.setenv("FORKPOINT_MODEL", "from-variable")
    monkeypatch.setenv("FORKPOINT_API_KEY", "variable")
    assert (fp.connect().backend.model, key_of(fp.connect())) == ("from-variable", "variable")

    llm = fp.connect(model="from-argument", api_key="argument", strategy="greedy")
    assert (llm.backend.model, key_of(llm), llm.strategy) == ("from-argument", "argument", "greedy")
    assert fp.connect("local:org/named").backend.model == "org/named"
    assert fp.connect("dev").backend.model == "from-variable"


async def test_a_model_name_with_a_colon_goes_to_the_url(serve):
    server, _ = await serve(Simulated(HI))
    code = (
        f"import sys, forkpoint as fp; llm = fp.connect_blocking({server.url!r}, model='llama3.2:1b');"
        "print(llm.generate('x').text, *{'torch', 'transformers', 'huggingface_hub'} & set(sys.modules))"
    )
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", code, stdout=asyncio.subprocess.PIPE)
    assert (await process.communicate())[0] == b"Hi there\n"
    assert server.bodies[0]["model"] == "llama3.2:1b"


async def test_the_blocking_form_works_inside_a_running_loop():
    threads = set(threading.enumerate())
    with fp.connect_blocking(ToyBackend(HI)) as llm:
        assert llm.generate("x").text == "Hi there"
        stream = llm.stream("x")
        assert [chunk.text for chunk in stream] == ["Hi", " there"]
        assert stream.result.text == "Hi there"
        assert next(iter(llm.stream("x"))).text == "Hi"
        with pytest.raises(fp.ConfigError):
            llm.generate("")
    assert set(threading.enumerate()) <= threads


async def test_one_client_serves_one_event_loop_after_another(serve):
    server, _ = await serve(Simulated(HI))
    llm = fp.connect(server.url)
    for _ in range(2):
        assert (
            await asyncio.to_thread(asyncio.run, llm.generate("x", strategy="entropy"))
        ).text == "Hi there"


async def test_message_forms():
    messages = [
        {"role": "developer", "content": "one"},
        {"role": "user", "content": [{"type": "text", "text": "tw"}, {"type": "text", "text": "o "}]},
        {"role": "assistant", "content": "Hi"},
    ]
    result = await toy(HI).generate(messages)
    assert (result.prompt_text, result.text, len(messages)) == ("one two Hi", " there", 3)


async def test_other_packages_add_strategies_and_backends(monkeypatch):
    Path("plugin.py").write_text(
        "import forkpoint as fp\nfrom forkpoint.testing import *\n"
        "class Quit(fp.Rule):\n    def review(self, kept, run): return fp.Stop()\n"
        "def backend(rest, api_key): return ToyBackend(ToyModel.script(*rest))\n"
    )
    points = {
        "forkpoint.strategies": {"quit": "plugin:Quit"},
        "forkpoint.backends": {"spell": "plugin:backend"},
    }
    monkeypatch.syspath_prepend(".")
    monkeypatch.setattr(
        specs,
        "plugins",
        lambda group: {k: importlib.metadata.EntryPoint(k, v, group) for k, v in points[group].items()},
    )
    assert (await fp.connect("spell:abc").generate("x", strategy="quit")).text == "a"


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("x", {"strategy": "entorpy"}, "Unknown strategy 'entorpy'. Did you mean 'entropy'"),
        (
            "x",
            {"strategy": {"name": "entropy", "topk": 3}},
            "Unknown entropy setting 'topk'. Did you mean 'top_k'",
        ),
        ("x", {"strategy": {"name": "sample", "top_p": 1.5}}, r"sample: top_p = 1.5 .*<= 1"),
        ("x", {"strategy": {"name": "creative", "restore": "first"}}, "restore = 'first'.*'second', 'top'"),
        ("x", {"strategy": {"top_k": 3}}, "is not a strategy"),
        ("x", {"strategy": ["diverse", "diverse"]}, "at most one search"),
        ("x", {"strategy": fp.strategies.Entropy}, r"Pass an instance"),
        ("x", {"temperature": float("nan")}, "temperature must be a finite number"),
        ("x", {"temperature": -1}, r"temperature = -1 .*>= 0"),
        ("x", {"n": 0}, r"n = 0 .*>= 1"),
        ("x", {"max_tokens": "5"}, "max_tokens = '5' .*Expected `int`"),
        ("x", {"max_token": 5}, "Did you mean 'max_tokens'"),
        ("x", {"stop": ["a", ""]}, "stop .*length >= 1"),
        ("x", {"raw": "y"}, "exactly one of"),
        (None, {}, "exactly one of"),
        (" ", {}, "prompt is empty"),
        ([], {}, "prompt is empty"),
        ("\ud83d", {}, "not valid Unicode"),
        ({"role": "user", "content": "x"}, {}, "string or a list of messages"),
        (["x"], {}, r"messages\[0\] must be a mapping"),
        ([{"role": "usr", "content": "x"}], {}, "Did you mean 'user'"),
        ([{"role": "user"}], {}, r'messages\[0\] needs a "content"'),
        ([{"role": "user", "content": [{"type": "text"}]}], {}, "part that cannot be read"),
    ],
)
async def test_bad_input_is_refused_before_any_request(serve, prompt, options, message):
    server, llm = await serve(Simulated(constant({"a": 1})))
    with pytest.raises(fp.ConfigError, match=message):
        await llm.generate(prompt, **options)
    assert server.requests == []


@pytest.mark.parametrize(
    ("target", "settings", "message"),
    [
        ("localhost:8000", {}, "Unknown kind of backend 'localhost:'.*write http://localhost:8000"),
        ("org/model", {}, "write local:org/model"),
        ("http://", {}, "URL is malformed"),
        ("http://host:port", {}, "URL is malformed"),
        ("http://127.0.0.1:1", {"dialect": "vlm"}, "Did you mean 'vllm'"),
        ("http://127.0.0.1:1", {"dialect": {"max_logprob": 5}}, "Did you mean 'max_logprobs'"),
        ("http://127.0.0.1:1", {"timeout": 0}, "timeout = 0"),
        ("http://127.0.0.1:1", {"device": "cpu"}, "Unknown endpoint setting 'device'"),
        ("local:m", {"dtype": "fp16"}, "dtype = 'fp16'.*'float16'"),
        ("local:m", {"strategy": "nope"}, "Unknown strategy"),
        (None, {"config": "absent.toml"}, "Cannot read the config file absent.toml"),
        (None, {"config": 3}, "path of a TOML file"),
        (5, {}, "Cannot connect to a int"),
    ],
)
def test_bad_targets(target, settings, message):
    with pytest.raises(fp.ConfigError, match=message):
        fp.connect(target, **settings)


@pytest.mark.parametrize(
    ("text", "target", "message"),
    [
        ("default = dev", None, r"not valid TOML.*line 1"),
        ("[profile.dev]", None, "Did you mean 'profiles'"),
        (CONFIG.replace('"dev"', '"deb"'), None, "default profile 'deb'. Did you mean 'dev'"),
        (CONFIG.replace('default = "dev"', ""), None, "no default.*dev, prod"),
        (CONFIG, "pord", "Did you mean 'prod'"),
        (CONFIG, "prod", "PROD_KEY is not set"),
        (CONFIG.replace("PROD_KEY", "sk-secret"), "prod", "not the key itself.$"),
        (CONFIG.replace("api_key_env", "api_key"), None, "holds a key"),
        (CONFIG.replace("dtype", "dtyp"), None, "Did you mean 'dtype'"),
        (CONFIG + "temperature = 0.7", None, 'belongs to a strategy.*"sample", temperature = 0.7'),
        (CONFIG + "Max-Tokens = 1", None, "'Max-Tokens'. Write it as max_tokens"),
        (CONFIG + 'x = "C:\\Users"', None, "backslash"),
        (CONFIG.replace("local:org", "org"), None, "write local:org/small"),
        (CONFIG + "seed = 1", None, "Profile 'prod': seed has no default.*each call"),
        (CONFIG + "max_tokens = 0", None, "max_tokens = 0"),
        ("[profiles.dev]\nmodel = 'm'", "dev", "needs a backend"),
    ],
)
def test_bad_config(text, target, message):
    Path("forkpoint.toml").write_text(text)
    with pytest.raises(fp.ConfigError, match=message):
        fp.connect(target)


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(fp.ConfigError, match=r'pip install "forkpoint\[local\]"'):
        fp.connect("local:m")


def test_the_key_variable_stays_with_the_server_that_it_was_set_for(monkeypatch):
    monkeypatch.setenv("FORKPOINT_BACKEND", "http://127.0.0.1:1/v1")
    monkeypatch.setenv("FORKPOINT_API_KEY", "for-one")
    assert key_of(fp.connect()) == key_of(fp.connect("http://127.0.0.1:1")) == "for-one"
    assert fp.connect("http://127.0.0.1:2/v1").backend._endpoint.address.headers == {}


async def test_a_calls_options_beat_the_clients_which_beat_the_profiles(serve):
    server, _ = await serve(Simulated(constant({"a": 1})))
    Path("forkpoint.toml").write_text(
        f'[profiles.p]\nbackend = "{server.url}"\nmax_tokens = 3\nextra_body = {{ a = 1, b = 1 }}'
    )
    async with fp.connect("p") as plain, fp.connect("p", max_tokens=4, extra_body={"b": 2}) as llm:
        assert (await plain.generate("x")).text == "aaa"
        assert (await llm.generate("x")).text == "aaaa"
        assert (await llm.profile("p").generate("x")).text == "aaaa"
        assert (await llm.generate("x", max_tokens=5, extra_body={"c": 3})).text == "aaaaa"
        assert [server.bodies[-1][name] for name in "abc"] == [1, 2, 3]


async def test_a_clients_defaults_hold_over_http_too():
    messages = [{"role": "user", "content": "x"}]
    create = fp.connect(ToyBackend(constant({"a": 1})), max_tokens=3).openai().chat.completions.create
    assert (await create(model="", messages=messages)).choices[0].message.content == "aaa"
    assert (await create(model="", messages=messages, max_tokens=1)).choices[0].message.content == "a"
    create = fp.connect(ToyBackend(HI), stop=" th").openai().chat.completions.create
    assert (await create(model="", messages=messages)).choices[0].message.content == "Hi"
    assert (await create(model="", messages=messages, stop=[])).choices[0].message.content == "Hi there"


async def test_a_servers_limit_holds_over_its_clients_default():
    llm = fp.connect(ToyBackend(constant({"a": 1})), max_tokens=9)
    async with served(llm, limits=Limits(max_tokens=2)) as url, httpx.AsyncClient() as http:
        reply = await http.post(
            f"{url}/chat/completions", json={"messages": [{"role": "user", "content": "x"}]}
        )
    assert reply.json()["choices"][0]["message"]["content"] == "aa"


def test_a_clients_own_profile_shares_its_backend_whatever_was_overridden():
    Path("forkpoint.toml").write_text(CONFIG)
    llm = fp.connect(max_batch=2)
    assert llm.profile("dev").backend is llm.backend


def test_a_patched_name_outlasts_the_lookup_of_another(monkeypatch):
    monkeypatch.setattr(fp, "connect", "fake")
    assert (hasattr(fp, "absent"), fp.connect) == (False, "fake")


def test_a_blocking_batch():
    with fp.connect_blocking(ToyBackend(HI)) as llm:
        outcomes = sorted(llm.batch(["x", " "]), key=lambda it: it.row)
        (second,) = llm.batch(llm.generate(prompt).text for prompt in ["x"])
    assert second.result.prompt_text == "Hi there"
    assert (outcomes[0].result.text, type(outcomes[1].error)) == ("Hi there", fp.ConfigError)


@pytest.mark.parametrize(
    ("target", "settings", "warns"),
    [(None, {}, True), (None, {"strategy": "greedy"}, False), ("dev", {}, False), ("local:m", {}, False)],
)
def test_a_variable_that_drops_the_default_strategy_is_logged(monkeypatch, caplog, target, settings, warns):
    Path("forkpoint.toml").write_text(CONFIG)
    monkeypatch.setenv("FORKPOINT_BACKEND", "http://127.0.0.1:1")
    fp.connect(target, **settings)
    assert ("its strategy is not used" in caplog.text) == warns


def test_names_can_be_joined_by_commas():
    assert specs.describe(specs.parse("Diverse, entropy")) == ["diverse", "entropy"]


@pytest.mark.parametrize("path", ["", "/", "/v1/", "/v1/chat/completions", "/api/chat", "/api/generate/"])
def test_a_base_url_as_people_paste_it(path):
    assert fp.connect(f" HTTP://127.0.0.1:1{path} ").backend._endpoint.address.base == "http://127.0.0.1:1/v1"
