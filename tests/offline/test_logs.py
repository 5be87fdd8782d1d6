"""A log as people really save it gives the verdict of the clean one, or an error that names the cause."""

import json
import math
import os
import pty
import re
import subprocess
import sys

import pytest
from click.testing import CliRunner

from curves import alerts, as_csv, audit, training, verdict
from gradvitals_collector.cli import main
from gradvitals_collector.offline import source

LOSS, NORM = (values.round(4) for values in training(points=200))
LOSS[100:120] *= 2
LOSS[197:] = math.nan
ROWS = list(zip(range(0, 2000, 10), LOSS.tolist(), NORM.tolist(), strict=True))
CLEAN = as_csv(step=range(0, 2000, 10), loss=LOSS, grad_norm=NORM)
LINES = CLEAN.splitlines(keepends=True)


def each(form, head="", tail=""):
    return head + "".join(form.format(*row) for row in ROWS) + tail


def records(**names):
    return [dict(zip(names or ("step", "loss", "grad_norm"), row, strict=True)) for row in ROWS]


def json_lines(items):
    return "".join(f"{json.dumps(item)}\n" for item in items)


HISTORY = [one for record in records() for one in (record, {"step": record["step"], "eval_loss": 99.0})]
TRAINER_STATE = json.dumps({"epoch": 1, "log_history": [*HISTORY, {"step": 1990, "train_loss": 9.0}], "x": 1}, indent=2)
FORMS = {
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "quotes and spaces": each('"{}", "{}", "{}"\n', '"Step", "Train Loss", "Grad Norm"\n'),
    "title and blank rows": "Loss of run 7,,\n\n" + CLEAN.replace("\n50,", "\n,,\n\n50,") + "\n\n",
    "no last newline": CLEAN.rstrip(),
    "steps as floats": each("{}.0,{},{}\n", LINES[0]),
    "grouped steps": each('"{:,}",{},{}\n', LINES[0]),
    "empty cells for NaN": CLEAN.replace("nan", ""),
    "evaluation rows": each("{0},{1},{2},\n{0},,,77\n", "global_step,loss,grad_norm,val_loss\n"),
    "Lightning": each("0,,{0},{1}\n0,{2},{0},\n", "epoch,grad_2.0_norm_total,step,train_loss_step\n"),
    "Weights & Biases": each("{0},{1},0,{2}\n", "Step,a - train/loss,a - train/loss__MIN,a - train/grad_norm\n"),
    "a restart": "".join([*LINES[:60], "590,nan,nan\n600,nan,nan\n", LINES[0], *LINES[41:]]),
    "a restart from nothing": "".join([*LINES[:60], *LINES[1:]]),
    "steps within epochs": LINES[0] + "".join(f"{step % 500},{loss},{norm}\n" for step, loss, norm in ROWS),
    "each rank's row": each("{0},{1},{2}\n{0},{1},{2}\n", LINES[0]),
    "a torn row": CLEAN + "2000,3.",
    "JSON Lines": json_lines(HISTORY),
    "nested JSON Lines": json_lines({"_step": a, "train": {"loss": b, "gnorm": str(c)}} for a, b, c in ROWS),
    "torn JSON Lines": json_lines(records()) + '{"step": 2000, "lo',
    "a JSON array": json.dumps(records()),
    "trainer_state.json": TRAINER_STATE,
    "trainer_state.json after a comment": f"# saved by hand\n{TRAINER_STATE}",
    "torn trainer_state.json": TRAINER_STATE[: TRAINER_STATE.index('"train_loss"')],
    "text": each(
        "step {:4}/9000 | loss {} (+0.1z)| norm {} | lr 1e-3\nval loss 77.0\n",
        "| max_steps | 9 |\n",
        "step 2000 | loss 3.",
    ),
    "Megatron's text": each(
        " iteration {}/ 9000 | lm loss: {:E} | loss scale: 1.0 | params norm: 7.0 | grad norm: {} |\n"
    ),
    "coloured text": each("[12:00:01] \x1b[31mstep: {:,}  \x1b[32mloss:  {}  \x1b[0mgrad_norm={}\n"),
    "text after its settings": each("iter {}: loss {}, norm {}\n", '{"a": 1}\nmax_steps=9 max_grad_norm=1.0 lr=0.1\n'),
    "nanoGPT's text": each("iter {}: loss {}, norm {}\n", "step 0: train loss 9.0, val loss 9.0\n" * 2),
    "lines of evaluation": each(
        "train | step {0} | aux loss 0.1 | train loss {1} | gnorm {2}\n| valid | step {0} | loss 77\n"
    ),
    "the norm on its own line": each("step {} loss {}\n  grad norm: {}\n"),
    "a split column": each("{0},train,{1},{2}\n{0},val,77,\n", "step,split,loss,grad_norm\n"),
    "a split key": json_lines(
        r | more for r in records() for more in ({"phase": "train"}, {"phase": "eval", "loss": 7})
    ),
    "a record of settings": json_lines([{"warmup_step": 9, "global_step": 0, "clip_grad_norm": 1.0}, *records()]),
    "empty as null": json_lines(records()).replace("NaN", "null"),
    "rows of nothing": "".join([*LINES[:50], "481,,\n482,,\n", *LINES[50:]]),
    "MLflow": each("loss,{1},{0}\naux_loss,7,{0}\ngrad_norm,{2},{0}\n", "key,value,step\n"),
    "printed dictionaries": each("{{'loss': '{1}', 'grad_norm': {2}, 'step': {0}}}\n"),
}


def essentials(found):
    return {key: found[key] for key in ("step", "points", "statistics", "summary", "audit", "incidents")}


def test_the_clean_log_has_its_spike_and_its_nan(tmp_path):
    found = verdict(tmp_path, CLEAN)
    assert alerts(found) == [("loss_spike", "critical", 1000), ("non_finite", "critical", 1970)]
    assert (found["step"], found["state"], found["audit"]["first_non_finite_step"]) == (1990, "finished", 1970)
    assert found["statistics"]["norm_history"] == NORM[-100:].tolist()
    assert found["summary"]["average_norm"] == pytest.approx(NORM.mean())


@pytest.mark.parametrize("form", FORMS)
def test_each_form_reads_as_the_clean_one(tmp_path, monkeypatch, form):
    monkeypatch.setattr(source, "_BLOCK_CHARACTERS", 997)
    found = verdict(tmp_path, FORMS[form])
    assert essentials(found) == essentials(verdict(tmp_path, CLEAN))
    assert bool(found["notes"]) == bool(re.search("torn|restart|epochs|empty|^text$", form))


def test_a_norm_that_is_logged_now_and_then_is_not_nan_in_between(tmp_path):
    text = LINES[0] + "".join(f"{a},{b},{c if a % 50 == 0 else ''}\n" for a, b, c in ROWS[:90])
    found = verdict(tmp_path, text)
    assert (found["incidents"], found["statistics"]["total_updates"]) == ([], 18)


@pytest.mark.parametrize(("other", "expected"), [("", [900]), ("2.5", [])])
def test_rows_that_go_empty_for_good_are_nan_unless_they_are_another_runs(tmp_path, other, expected):
    rows = [f"{a},{b},{c},2.5\n" if a < 900 else f"{a},,,{other}\n" for a, b, c in ROWS]
    found = verdict(tmp_path, "".join(["step,loss,grad_norm,other_loss\n", *rows]))
    assert alerts(found) == [("non_finite", "critical", step) for step in expected]


def test_flags_name_the_columns(tmp_path):
    expected = essentials(verdict(tmp_path, CLEAN))
    flags = "--step", "n", "--loss", "CE", "--norm", "g"
    for text in (each("{},{},{}\n", "n,ce,g\n"), json_lines(records(n=0, ce=0, g=0)), each("n={} ce={} g={}\n")):
        assert essentials(verdict(tmp_path, text, *flags)) == expected
        assert "--loss names 'nope'" in audit(tmp_path, text, "--loss", "nope", "--norm", "g").stderr


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "it is empty"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (LINES[0], "no row with a loss"),
        ("Nothing to see\n", "--loss and --norm"),
        ("step,accuracy\n1,0.5\n", "no loss or gradient norm is among 'step', 'accuracy'"),
        ("step,g_loss,d_loss\n1,2,3\n", "'g_loss' or 'd_loss'. Name it with --loss"),
        (LINES[0] + "1,2,3\n2,oops,3\n", "line 3: the loss is 'oops'"),
        (LINES[0] + '1,"1,234",3\n', "line 2: the loss '1,234' could have a decimal or a thousands comma"),
        (LINES[0] + "1,2,5,3,1\n", "line 2: it has 5 cells, and the header has 3"),
        (LINES[0] + "1,2,-3\n", "line 2: the norm is -3"),
        (LINES[0] + "1.5,2,3\n", "line 2: the step is 1.5"),
        (LINES[0] + f"{10**400},2,3\n", "line 2: the step is"),
        (LINES[0] + "".join(LINES[:0:-1]), "the steps run backwards"),
        ('{"loss": 1}\n{"loss": \n{"loss": 1}\n', "line 2: it is not valid JSON"),
        (json.dumps({"loss": [1.5, 2.5]}, indent=1), "it is JSON, but has no log_history"),
        ('{"loss": [1]}\n', "line 1: the loss is [1]"),
        ('{"log_history": [\n{"loss": 1},\n{"loss": oops},\n{"loss": 1}]}', "line 3: it is not valid JSON"),
        ("x" * 2**21, "longer than the limit"),
        (LINES[0] + "1,\x1b[2J,3\n", r"\x1b[2J"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_is_refused_with_its_cause(tmp_path, text, words):
    result = audit(tmp_path, text)
    assert (result.exit_code, result.stdout) == (2, "")
    assert words in result.stderr


def test_one_bad_file_does_not_stop_the_others(tmp_path):
    paths = [tmp_path / name for name in ("healthy", "absent", "broken")]
    paths[0].write_text("".join(LINES[:90]))
    paths[2].write_text(CLEAN)

    def run(*chosen):
        return CliRunner().invoke(main, ["audit", "--json", *(str(paths[i]) for i in chosen)])

    assert [run(*chosen).exit_code for chosen in ([0], [0, 2], [2, 1, 0])] == [0, 1, 2]
    lines = [json.loads(line) for line in run(0, 1, 2).stdout.splitlines()]
    assert [(line["run"], line.get("error")) for line in lines] == [
        (str(path), error) for path, error in zip(paths, (None, "No such file or directory", None), strict=True)
    ]


def test_the_verdict_in_words_is_short_and_keeps_a_name_inert(tmp_path):
    first, spike, nan = audit(tmp_path, CLEAN, name="a\x1b[2J").stdout.splitlines()
    assert first.endswith(r"a\x1b[2J: 2 incidents (200 points, to step 1990)")
    assert spike.startswith("  critical loss_spike at step 1000: the loss has risen from")
    assert nan.startswith("  critical non_finite at step 1970: the loss is nan twice running.")


def test_a_terminal_gets_a_progress_bar_for_a_large_file(tmp_path):
    (path := tmp_path / "log").write_text(as_csv(loss=training(points=120_000)[0]))
    command, (ours, theirs) = [sys.executable, "-m", "gradvitals_collector", "audit", path], pty.openpty()
    assert subprocess.run(command, stdout=subprocess.DEVNULL, stderr=theirs).returncode == 0
    assert b"100%" in os.read(ours, 2**16)
    os.close(ours), os.close(theirs)
