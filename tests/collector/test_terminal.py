import json
import re
import sqlite3
import stat
from contextlib import closing

import numpy as np
import pytest
from click.testing import CliRunner

import story
from gradvitals import Agent
from gradvitals_collector.cli import main
from gradvitals_protocol.keys import Keys
from processes import eventually, free_port
from wire import Peer, new_hub


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def told(collector):
    story.train("the story", collector.endpoint)


@pytest.mark.parametrize("option", ["--url", "--state"])
def test_status_and_explain_give_the_evidence_from_a_collector_or_its_folder(collector, told, option):
    place = option, collector.url if option == "--url" else collector.state
    assert re.search(r"the story +finished +459 +2 +1 ", command("status", *place).stdout)
    text = command("explain", "the story", *place).stdout
    for words in (
        "critical exploding_gradients, steps 150 to 169",
        rf"150 +{story.loss_at(150):.4g} +\d+\.?\d* +0.1 +b150",
        r"at step 260 .*\n +layer0.weight +missing +\d",
        r"at step 420 .*\n +shard.weight +NaN +\S+ +1\n",
        "shard.weight, rank 1, step 420: 16 values, 0 zero, 1 NaN, 0 Inf",
        r"first_non_finite_step +1 +step 420",
        r"norm  ▁.*█.*!",
    ):
        assert re.search(words, text), text
    assert json.loads(command("explain", "the story", "--json", *place).stdout) == collector.report("the story")


def test_they_find_what_an_embedded_collector_has_left_and_show_names_as_text(run):
    with Agent(run) as agent:
        agent.publish(5, {"w\x1b[2J": np.array([np.nan])}, batch="\x1b]0;x\a")
    text = eventually(lambda: "/finished/" in (found := command("explain", run).stdout) and found)
    assert (r"non-finite gradient in w\x1b[2J" in text, "\x1b" in text) == (True, False)


def test_a_run_with_no_step_is_explained_too(collector, run):
    Agent(run, endpoint=collector.endpoint).close()
    assert "No incidents" in command("explain", run, "--url", f"{collector.url}/metrics").stdout


def test_a_shard_that_is_down_is_an_error_beside_the_others_runs(collector, told):
    result = command("status", "--url", collector.url, "--url", down := f"http://127.0.0.1:{free_port()}")
    assert (result.exit_code, "the story" in result.stdout, f"cannot read from {down}" in result.stderr) == (
        1,
        True,
        True,
    )


def test_a_store_with_other_columns_is_an_error_beside_the_others_runs(collector, told, tmp_path):
    hub = Peer(new_hub(path=(path := tmp_path / "state.db"))).hub
    hub.tend(0.0)
    hub.keeper.store.close()
    with closing(sqlite3.connect(path)) as database:
        database.execute("ALTER TABLE runs DROP COLUMN warning")
    result = command("status", "--state", path, "--url", collector.url)
    assert (result.exit_code, "the story" in result.stdout) == (1, True)
    assert f"cannot read {path}: no such column: warning" in result.stderr


def test_a_store_that_cannot_be_reached_is_not_called_missing(tmp_path):
    (path := tmp_path / "state.db").symlink_to(path)  # unlike a permission, this stops root too
    assert f"cannot read {path}: Too many levels of symbolic links" in command("status", "--state", tmp_path).stderr


def test_init_deploy_makes_secrets_of_its_own_and_overwrites_nothing(tmp_path):
    folder = tmp_path / "new/deploy"
    assert command("init-deploy", folder).exit_code == 0
    token = (folder / "secrets/token").read_text()
    assert (folder / "secrets/read-credential").read_text().strip() == Keys(token).read_credential
    assert f"token={token}" in (folder / "kubernetes/secret.env").read_text()
    assert [stat.S_IMODE((folder / name).stat().st_mode) for name in ("secrets", "kubernetes/secret.env")] == [
        0o700,
        0o600,
    ]
    assert stat.S_IMODE((folder / "prometheus/rules.yml").stat().st_mode) == 0o644
    assert "is not empty" in command("init-deploy", folder).stderr
    assert (folder / "secrets/token").read_text() == token
