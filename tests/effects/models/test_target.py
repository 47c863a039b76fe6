import pytest

from reyn.effects.models.target import resolve
from reyn.errors import UsageError
from reyn.project.endpoints import Endpoint
from tests.support.model_server import ModelServer

BASE = "http://127.0.0.1:8000/v1"

pytestmark = pytest.mark.usefixtures("client")  # it clears the proxy variables


@pytest.mark.parametrize(
    ("endpoint", "direct"),
    [
        (Endpoint("openai/m", BASE, options={"temperature": 0, "stream": False}), True),
        (Endpoint("m", BASE), True),
        (Endpoint("local/a/b"), True),
        (Endpoint("openai/m"), False),
        (Endpoint("anthropic/m", BASE), False),
        (Endpoint("openai/m", BASE, options={"drop_params": True}), False),
        (Endpoint("openai/m", BASE, options={"transport": "litellm"}), False),
        (Endpoint("openai/m", "http://me:pw@127.0.0.1/v1"), False),
    ],
)
def test_only_plain_endpoints_go_direct(endpoint, direct):
    assert resolve(endpoint).direct == direct


def test_an_address_behind_a_proxy_is_left_to_litellm(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:3128")
    assert resolve(Endpoint("m", BASE)).direct
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:3128")
    assert not resolve(Endpoint("m", BASE)).direct
    assert resolve(Endpoint("local/a/b")).direct
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert resolve(Endpoint("m", BASE)).direct


@pytest.mark.parametrize("address", ["localhost:8000", "ftp://127.0.0.1", "http://127.0.0.1:port", "http://"])
def test_a_bad_address_names_its_setting(address):
    with pytest.raises(UsageError, match=r"models\.light\.api_base"):
        resolve(Endpoint("m", address, setting="models.light"))


@pytest.mark.parametrize(
    ("model", "named"),
    [("openai/m", "OPENAI_API_KEY"), ("anthropic/m", "ANTHROPIC_API_KEY"), ("no/such", "provider")],
)
def test_a_missing_key_or_unknown_provider_fails_before_any_call(client, monkeypatch, capfd, model, named):
    from reyn.effects.models.through_litellm import litellm

    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(litellm, "acompletion", lambda **_: pytest.fail("a call was made"))
    result = client.use(None, model).ask()
    assert result.kind == "fatal" and named in result.message and "models.standard" in result.message
    assert client.check() == result.message
    with pytest.raises(UsageError, match=named):
        client.run(client.models.warm(client.spec))
    assert capfd.readouterr().out == ""


def test_check_sees_whether_a_server_listens_without_calling_it(client):
    with ModelServer(lambda body: "hi") as server:
        assert client.use(server.url).check() is None
    assert "cannot be reached" in client.check() and not server.requests
