from collections import Counter

import pytest

from gradvitals import ParamIdentity, RuntimeAudit
from gradvitals_protocol.addresses import parse_endpoint, parse_endpoints, shard_of
from gradvitals_protocol.keys import Keys, new_token
from gradvitals_protocol.limits import MAX_NAME_BYTES
from gradvitals_protocol.text import clean_name

FIELDS = list(RuntimeAudit().finding_counts())


@pytest.mark.parametrize("field", FIELDS)
def test_any_finding_makes_an_audit_unclean(field):
    audit = RuntimeAudit(**{field: 0 if field == "first_non_finite_step" else [ParamIdentity("model", "w")]})
    assert not audit.is_clean()
    assert audit.has_unknown_evidence() == field.endswith(("conflicts", "mismatches"))


def test_an_empty_audit_has_eight_fields_and_is_clean():
    assert len(FIELDS) == 8
    assert RuntimeAudit().to_dict() == {field: None if "step" in field else [] for field in FIELDS} | {
        "is_clean": True,
        "has_unknown_evidence": False,
    }


def test_names_become_one_inert_line_and_stay_distinct():
    assert clean_name("层.0 é") == "层.0 é"
    assert clean_name("a\n\x1b[2J\udc80") == r"a\n\x1b[2J\udc80"
    long = [clean_name("é" * 1000 + end) for end in "ab"]
    assert long[0] != long[1]
    assert all(len(name.encode()) <= MAX_NAME_BYTES for name in long)


def test_loopback_endpoints_are_accepted():
    assert parse_endpoint("tcp://localhost:5557") == "tcp://127.0.0.1:5557"
    assert parse_endpoint("tcp://[::1]:5557") == "tcp://[::1]:5557"


@pytest.mark.parametrize("endpoint", ["tcp://0.0.0.0:1", "tcp://*:1", "tcp://[::]:1", "tcp://node.invalid:1"])
def test_other_hosts_need_a_token(endpoint):
    assert parse_endpoint(endpoint, has_token=True) == endpoint.replace("*", "0.0.0.0")
    with pytest.raises(ValueError, match="not a loopback address"):
        parse_endpoint(endpoint)


def test_shards_share_the_runs_in_any_order_and_a_new_one_takes_only_its_own():
    three = parse_endpoints("tcp://a:1, tcp://B:1,ipc:///c,d", has_token=True)
    assert three == ["tcp://a:1", "tcp://b:1", "ipc:///c,d"]
    before = {run: shard_of(run, three) for run in map(str, range(900))}
    assert min(Counter(before.values()).values()) > 250
    assert all(shard_of(run, ["tcp://e:1", *three[::-1]]) in (shard, "tcp://e:1") for run, shard in before.items())


def test_keys_follow_from_the_token_alone_and_a_weak_one_is_refused_unshown():
    keys = Keys(token := new_token())
    assert vars(Keys(f" {token}\r\n")) == vars(keys)
    assert len({*vars(keys).values(), *vars(Keys(new_token())).values()}) == 12
    assert token not in repr(keys)
    with pytest.raises(ValueError, match="use `gradvitals token`") as raised:
        Keys("hunter2")
    assert "hunter2" not in str(raised.value)
