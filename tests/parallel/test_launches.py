"""Whole launches by torchrun: the shared embedded collector, and an elastic restart."""

import re
import textwrap

import gradvitals
from processes import torchrun

LOOP = """
    import datetime, math, os, torch, torch.distributed as dist, gradvitals

    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", f"file://{__file__}.{attempt}", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    first = 2 if attempt else 0  # the checkpoint is older than the crash
    monitor = gradvitals.attach(model, optimizer, step=first)
    for step in range(first, 6):
        optimizer.zero_grad()
        (model(torch.randn(8, 4)).sum() * (math.nan if (attempt, rank, step) == (0, 1, 4) else 1)).backward()
        optimizer.step()
    clean = monitor.audit(60).is_clean()
    os.write(1, f"run {monitor.run} at {monitor.url}\\n".encode())
    dist.barrier()
    if os.environ.get("CRASH") and not clean:
        os._exit(1)
    monitor.close()
    os._exit(0)
"""


def launch(tmp_path, *options, **environment):
    (script := tmp_path / "train.py").write_text(textwrap.dedent(LOOP))
    result = torchrun(2, *options, script, **environment)
    [(run, _)] = set(re.findall(r"run (\S+) at (\S+)", result.stdout))
    return run, result.stderr


def test_the_ranks_of_one_machine_share_the_embedded_collector_and_log_its_alert(tmp_path):
    run, log = launch(tmp_path)
    assert log.count("the embedded collector serves") == 1
    assert re.search(rf"critical: {run} step 4: .*, rank 1 \(", log)


def test_an_elastic_restart_from_an_earlier_step_is_a_new_attempt_of_the_same_run(tmp_path, collector):
    run, _ = launch(tmp_path, "--max-restarts=1", CRASH="1", GRADVITALS_ENDPOINT=collector.endpoint)
    report, metrics = collector.report(run), collector.metrics(run)
    assert [(incident["kind"], incident["step"]) for incident in report["incidents"]] == [("non_finite", 4)]
    assert (report["state"], report["step"], report["audit"]["is_clean"]) == ("finished", 5, True)
    assert (metrics["steps_total"], metrics["incomplete_steps_total"]) == (10, 0)


def test_several_machines_with_no_endpoint_are_told_what_to_do(monkeypatch, caplog, run):
    for name, value in {"RANK": "3", "WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "8"}.items():
        monkeypatch.setenv(name, value)
    gradvitals.Agent(run).close()
    assert "sees only 8 of its 16 ranks" in caplog.text
    assert "GRADVITALS_ENDPOINT" in caplog.text
