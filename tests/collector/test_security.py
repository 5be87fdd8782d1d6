import base64
import os
import ssl
import subprocess
import urllib.error
import urllib.request

import numpy as np
import pytest
import zmq
from click.testing import CliRunner

from gradvitals import Agent
from gradvitals_collector.cli import main
from gradvitals_protocol.codec import encode
from gradvitals_protocol.keys import Keys, new_token
from gradvitals_protocol.messages import Hello
from processes import CollectorProcess, eventually, get, program
from proxy import Proxy

ONE, TOKEN = {"a.private.name": np.ones(4)}, new_token()
READ = Keys(TOKEN).read_credential


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    with CollectorProcess(tmp_path_factory.mktemp("guarded"), token=TOKEN, prepare=lambda: os.umask(0)) as process:
        yield process
        assert not any(word in process.log() for word in ("Traceback", TOKEN, READ))


def test_the_right_token_gets_in_and_nothing_travels_in_clear(guarded, run, monkeypatch):
    monkeypatch.setenv("GRADVITALS_TOKEN", TOKEN)
    with Proxy(guarded.endpoint) as proxy, Agent(run, endpoint=proxy.endpoint) as agent:
        agent.publish(0, ONE)
    assert guarded.metrics(run)["gradient_norm"] == 2
    assert b"CURVE" in proxy.seen
    assert not any(text.encode() in proxy.seen for text in (run, *ONE, TOKEN))


@pytest.mark.parametrize(
    ("is_guarded", "token", "words"),
    [
        (True, new_token(), "the token is wrong"),
        (True, None, "it needs a token"),
        (False, TOKEN, "the collector has none"),
    ],
    ids=["wrong", "missing", "unwanted"],
)
def test_a_bad_token_is_one_clear_line_in_the_training_log(guarded, collector, run, caplog, is_guarded, token, words):
    target = guarded if is_guarded else collector
    agent = Agent(run, endpoint=target.endpoint, token=token)
    agent.publish(0, ONE)
    eventually(lambda: words in caplog.text)
    agent.close(0.1)
    assert (caplog.text.count(words), str(token) in caplog.text) == (1, False)
    assert f"1 step of {run} did not reach the collector" in caplog.text
    assert run not in target.get("/api/runs")


def test_knowing_the_collectors_public_key_is_not_enough(guarded, run):
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger, dealer.curve_serverkey = 0, Keys(TOKEN).collector_public
        dealer.curve_publickey, dealer.curve_secretkey = zmq.curve_keypair()
        with dealer.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH) as monitor:
            dealer.connect(guarded.endpoint)
            dealer.send(encode([Hello(run, "s", 0.0, 0, 1, "h", "1", 0)]))
            assert monitor.poll(60_000)
            dealer.disable_monitor()
    assert run not in guarded.get("/api/runs")


@pytest.mark.parametrize(
    "path",
    ["/", "/metrics", "/api/runs", "/api/runs/x", "/api/recordings/x", pytest.param(f"/?token={READ}", id="query")],
)
def test_http_needs_the_read_credential_and_the_token_is_not_it(guarded, path):
    for given in ("", f"Bearer {TOKEN}", "Basic !!", "Bearer é"):
        with pytest.raises(urllib.error.HTTPError, match="401") as raised:
            get(guarded.url + path, {"Authorization": given})
        assert raised.value.headers["WWW-Authenticate"].startswith("Basic")


def test_a_browser_and_export_can_present_it_and_a_probe_needs_none(guarded, run):
    with Agent(run, endpoint=guarded.endpoint, token=TOKEN) as agent:
        agent.publish(0, ONE)
    assert run in get(guarded.url, {"Authorization": f"Basic {base64.b64encode(f'me:{READ}'.encode()).decode()}"})
    assert get(f"{guarded.url}/healthz") == "ok\n"
    export = ["export", run, "--url", guarded.url]
    assert "needs the right GRADVITALS_TOKEN" in CliRunner().invoke(main, export).stderr
    assert CliRunner().invoke(main, export, env={"GRADVITALS_READ_TOKEN": READ}).exit_code == 0


def test_the_command_makes_tokens_and_reads_one_from_a_file(tmp_path):
    first, second = (CliRunner().invoke(main, ["token"]).stdout for _ in range(2))
    assert first != second
    (file := tmp_path / "token").write_bytes(f"\ufeff{first.strip()}\r\n".encode())
    shown = CliRunner().invoke(main, ["token", "--read", "--token-file", str(file)])
    assert shown.stdout == f"{Keys(first).read_credential}\n"
    file.write_text("")
    assert "22 or more" in CliRunner().invoke(main, ["token", "--read", "--token-file", str(file)]).stderr


def test_state_files_are_private_whatever_the_umask_and_hold_no_secret(guarded):
    files = [path for path in guarded.state.iterdir() if path.name != "log"]
    assert {"state.db", "state.db-wal", "address.json"} <= {path.name for path in files}
    assert {path.stat().st_mode & 0o777 for path in files} == {0o600}
    assert not any(secret.encode() in path.read_bytes() for path in files for secret in (TOKEN, READ))


def test_an_embedded_collector_keeps_to_the_token_too(run):
    with Agent(run, token=TOKEN) as agent:
        assert agent.audit().is_clean()
        with pytest.raises(urllib.error.HTTPError, match="401"):
            get(f"{agent.url}/metrics")
        assert run in get(f"{agent.url}/metrics", {"Authorization": f"Bearer {READ}"})


def test_https(tmp_path):
    subject = "-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"
    make = program("openssl"), "req", "-x509", "-newkey", "ed25519", "-nodes", "-keyout", "-", *subject
    (pem := tmp_path / "tls.pem").write_bytes(subprocess.run(make, capture_output=True, check=True).stdout)
    with CollectorProcess(tmp_path / "state", "--tls-pem", pem) as process:
        with pytest.raises(OSError):  # noqa: PT011
            get(process.url.replace("https", "http"))
        handlers = (
            urllib.request.ProxyHandler({}),
            urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=pem)),
        )
        assert urllib.request.build_opener(*handlers).open(f"{process.url}/healthz").read() == b"ok\n"
        assert "Traceback" not in process.log()
