import itertools
import json
import math

import pytest
from click.testing import CliRunner

from curves import alerts, audit, verdict
from gradvitals_collector.cli import main

SCHEMA, RUN = "candle-graph/runtime/2", {"entrypoint": "train", "profile": "debug", "build_id": "b1"}
_ids = itertools.count()


def event(kind, **fields):
    return {"kind": kind, "event_id": f"e{next(_ids):04}"} | fields


def gradient(key, state, **fields):
    return event("gradient", root="vb", key=key, state=state, **fields)


def tensor(**fields):
    usual = {"static_id": "x", "shape": [8, 8], "dtype": "F32", "device": "cpu", "contiguous": True}
    return event("tensor", **usual | {"requires_grad": True} | fields)


def value(**fields):
    return event("value", min=0, max=1.0, abs_max=1.0, **fields)


def as_lines(*events):
    return "".join(
        f"{json.dumps(one)}\n" for one in [*events[:1], {"kind": "meta", "schema": SCHEMA} | RUN, *events[1:]]
    )


def as_document(*events):
    lists = {}
    for one in events:
        lists.setdefault(f"{one['kind']}s", []).append({k: v for k, v in one.items() if k != "kind"})
    return json.dumps({"schema": SCHEMA, "run": RUN} | lists, indent=1)


@pytest.fixture(params=[as_lines, as_document])
def form(request):
    return request.param


def keys(found, field):
    return [one.get("identity", one)["key"] for one in found["audit"][field]]


def test_the_highest_step_decides_and_the_first_nan_stays(tmp_path, form):
    events = [
        gradient("healed", "present", step=9, norm=3.0),
        gradient("healed", "non_finite", step=4),
        gradient("idle", "missing", step=9),
        gradient("flat", "zero", step=9, norm=0),
        gradient("other", "present", step=9, norm=4),
    ]
    found = verdict(tmp_path, form(*events))
    assert [keys(found, f"{state}_gradients") for state in ("missing", "zero", "non_finite")] == [
        ["idle"],
        ["flat"],
        [],
    ]
    assert (found["step"], found["audit"]["first_non_finite_step"], found["statistics"]["current_norm"]) == (9, 4, 5)
    assert found["parameters"]["other"] == {"norm": 4, "mean": None, "std": None, "abs_max": None}
    assert alerts(found, "kind", "step", "where", "rank") == [("non_finite", 4, "healed", None)]


@pytest.mark.parametrize(
    ("first", "second", "conflict"),
    [
        ({"step": 1, "norm": 1.0}, {"step": 2, "norm": 2.0}, False),
        ({"step": 1, "norm": 1.0}, {"step": 1, "norm": 2.0}, True),
        ({"step": 1, "norm": 1.0}, {"norm": 1}, False),
        ({"step": 1, "norm": 1.0}, {}, True),
        ({"state": "non_finite", "norm": math.nan}, {"state": "non_finite", "norm": math.nan}, False),
    ],
)
def test_facts_that_disagree_are_a_conflict(tmp_path, form, first, second, conflict):
    found = verdict(tmp_path, form(*(gradient("w", **{"state": "present"} | one) for one in (first, second))))
    assert (keys(found, "gradient_conflicts"), found["audit"]["has_unknown_evidence"]) == (["w"] * conflict, conflict)


def test_tensors_values_and_identity_are_audited(tmp_path, form):
    events = [tensor(), tensor(shape=[8, 16], contiguous=False, dtype="BF16"), tensor(static_id=None, device="cuda:0")]
    events += [value(source="gate", saturated_count=2), value(source="logits", nonfinite_count=1, step=7)]
    found = verdict(tmp_path, form(*events), "--expect", "build_id=b2", "--expect", "analysis_id=a")
    assert [(one["kind"], one["values"]) for one in found["audit"]["tensor_conflicts"]] == [
        ("dtype", ["BF16", "F32"]),
        ("shape", ["[8, 16]", "[8, 8]"]),
        ("layout", ["false", "true"]),
    ]
    assert found["audit"]["identity_mismatches"] == [{"field": "build_id", "expected": "b2", "observed": "b1"}]
    assert found["audit"]["saturating_activations"] == [{"root": "value", "key": "gate"}]
    assert alerts(found, "kind", "step", "where")[:2] == [("saturation", 0, "gate"), ("non_finite", 7, "logits")]
    assert "identity_mismatches: build_id" in audit(tmp_path, form(*events), "--expect", "build_id=b2").stdout


def test_the_live_detectors_run_on_its_steps(tmp_path, form):
    events = [gradient("a", "present", step=step, norm=50 if step >= 40 else 1) for step in range(60)]
    events += [gradient("b", "missing", step=step) for step in range(60)]
    assert alerts(verdict(tmp_path, form(*events)), "kind", "step") == [
        ("missing_gradients", 0),
        ("exploding_gradients", 40),
    ]


def test_a_torn_last_line_is_reported_and_the_rest_audited(tmp_path):
    found = verdict(tmp_path, as_lines(gradient("w", "zero")) + '{"kind": "gra')
    assert (keys(found, "zero_gradients"), found["notes"]) == (["w"], ["line 3 is cut short, and was left out"])


@pytest.mark.parametrize(
    ("events", "words"),
    [
        ([tensor(event_id="same"), gradient("w", "zero", event_id="same")], "duplicate event_id 'same'"),
        ([tensor(event_id="")], "empty event_id"),
        ([gradient("w", "missing", norm=1.0)], "contradicts its state"),
        ([gradient("w", "present", norm=0.0)], "contradicts its state"),
        ([gradient("w", "present", norm=-1.0)], "cannot be negative"),
        ([gradient("w", "Present")], "the state 'Present'"),
        ([gradient("w", "zero", step=-1)], "step must be a whole number"),
        ([tensor(dtype=None)], "has no dtype"),
    ],
)
def test_a_bad_record_is_refused(tmp_path, form, events, words):
    result = audit(tmp_path, form(*events))
    assert (result.exit_code, words in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (as_lines().replace("runtime/2", "runtime/9"), "the schema is 'candle-graph/runtime/9'"),
        ("# saved by hand\n" + as_lines(gradient("w", "zero", norm=0)), "line 1: it is not valid JSON"),
        (as_lines() * 2, "line 2: it is a second meta record"),
        (json.dumps(tensor()) + "\n", "no meta record"),
        (as_lines({"kind": "nope"}), "line 1: its kind is 'nope'"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, text, words):
    assert words in audit(tmp_path, text).stderr


@pytest.mark.parametrize("depth", [48_000, 100_000])
def test_a_value_that_is_nested_too_deeply_is_refused(tmp_path, depth):
    """At some depths `json` reads a value that `repr` cannot print."""
    deep = '{"a":' * depth + "1" + "}" * depth
    meta = f'{{"kind": "meta", "schema": "candle-graph/runtime/1", "entrypoint": {deep}}}'
    (path := tmp_path / "deep.jsonl").write_text(meta + '\n{"kind": "value"}\n')
    result = CliRunner().invoke(main, ["audit", str(path)])
    assert (result.exit_code, result.stderr.startswith(f"Error: {path}: ")) == (2, True)
