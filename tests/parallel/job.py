"""Run by torchrun: trains each case as a run of its own, and writes down what was true. Takes an output folder."""

import gc
import json
import math
import os
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.tensor import DTensor

import accelerator
import gradvitals
import setups
from cases import BLAMED, CLIPPED_BY_HAND, HEALTHY, MISSING_HOOKS, ON_A_DEVICE, OWN_CLIP
from gradvitals import log
from gradvitals.pytorch import internals

GUILTY = 2


def collectives():
    return sum(group._get_sequence_number_for_group() for group in dist.distributed_c10d._world.pg_map)


def local_weights(setup):
    held = [p.to_local() if isinstance(p, DTensor) else p for p in setup.optimizer.param_groups[0]["params"]]
    return [weights.tolist() for weights in held]


def train(
    setup, run, steps=6, spoil=None, after_backward=None, after_clip=None, applies=None, own_clip=None, **options
):
    """With no `run`, nothing is attached. The callbacks take the step's number."""
    began = collectives()
    monitor = run and gradvitals.attach(setup.watched, setup.optimizer, run, **options)
    setup.after_attach()
    truth = {"norms": [], "clips": 0}
    for step in range(steps):
        setup.zero_grad()
        loss = setup.backward(lambda loss, micro, step=step: spoil(loss, step, micro) if spoil else loss)
        after_backward and after_backward(step)
        truth["parameters"] = setup.true_norms()
        truth["norms"].append(setups.global_norm(truth["parameters"]))
        total = monitor.clip_grad_norm_(own_clip) if own_clip else setup.clip()
        if own_clip:
            truth.setdefault("returned", []).append(float(total.full_tensor() if isinstance(total, DTensor) else total))
            truth.setdefault("applied", []).append(setups.global_norm(setup.true_norms()))
        truth["clips"] += total is not None
        after_clip and after_clip(step)
        if applies is None or applies(total):
            setup.optimizer.step()
    dist.all_reduce(mean := torch.tensor(loss / setups.WORLD, dtype=torch.float64))
    truth["loss"] = mean.item()
    monitor and monitor.close(timeout_s=60)
    return truth | {"trace": [local_weights(setup), collectives() - began]}


def on_guilty_rank(action):
    return lambda *arguments: action(*arguments) if dist.get_rank() == GUILTY else None


def nan_in_backward(loss, step, micro_batch):
    """Only the rank's backward is bad: no loss gives it away."""
    if (dist.get_rank(), step, micro_batch) == (GUILTY, 3, 0):
        loss.register_hook(lambda gradient: gradient * math.nan)
    return loss


def healthy(name):
    make = getattr(setups, name)
    make().after_attach()  # the first use of a mesh makes its groups
    unwatched, watched = train(make(), None), train(make(), name)
    dist.all_reduce(unchanged := torch.tensor(int(unwatched["trace"] == watched["trace"])), dist.ReduceOp.MIN)
    return watched | {"unchanged": bool(unchanged)}


def faults():
    for name in BLAMED:
        yield f"nan-{name}", getattr(setups, name)(), {"spoil": nan_in_backward}

    def louder(loss, step, micro_batch):
        return loss * (100 if dist.get_rank() == GUILTY and step >= 5 else 1)

    for name in ("DdpNoSync", "Fsdp2", "ByHand"):
        yield f"loud-{name}", getattr(setups, name)(), {"spoil": louder, "steps": 16}

    setup = setups.Ddp()
    setup.model.register_comm_hook(None, fp16_compress_hook)
    yield "compression", setup, {"spoil": lambda loss, step, micro: loss * (1e7 if (step, micro) == (3, 1) else 1)}

    setup = setups.Ddp()
    edit = on_guilty_rank(lambda step: step == 3 and setup.net.up.bias.grad.fill_(math.nan))
    yield "nan-after-reduction", setup, {"after_backward": edit}

    teacher = setups.Ddp()

    def with_a_teacher(loss, step, micro_batch):
        torch.no_grad()(teacher.model)(teacher.inputs())
        return nan_in_backward(loss, step, micro_batch)

    yield "nan-with-a-teacher", teacher, {"spoil": with_a_teacher}

    def nan_in_forward(step):
        if step == 2:
            setup.net.up.register_forward_hook(lambda *call: call[2] * math.nan)

    for name in ("Ddp", "Fsdp2", "Fsdp1", "TensorParallel"):
        setup = getattr(setups, name)()
        yield f"forward-{name}", setup, {"after_clip": on_guilty_rank(nan_in_forward)}

    setup = setups.Ddp()
    setup.model = setup.net
    yield "bypassed", setup, {}

    yield "never-reduced", setups.Setup(), {}

    setup = setups.TensorParallel()
    clip = on_guilty_rank(lambda step: step >= 2 and torch.nn.utils.clip_grad_norm_(setup.net.down.bias, 1e-3))
    setup.net.head = torch.nn.Identity()
    setup.optimizer = setup.make_optimizer()
    setup.loss = lambda: (setup.net(setup.inputs()) * setup.inputs()).mean()  # no gradient depends on `down.bias`
    yield "drift", setup, {"after_clip": clip, "steps": 12}

    setup = setups.Fsdp2()

    def spoil_one_shard(step):
        if step == 3 and dist.get_rank() == GUILTY:
            setup.net.up.bias.grad.to_local().fill_(math.nan)

    options = {"after_backward": spoil_one_shard, "applies": lambda total: total.full_tensor().isfinite()}
    yield "thrown-away", setup, options


def scaled(name, scaler):
    setup, norms = getattr(setups, name)(), []
    with gradvitals.attach(setup.watched, setup.optimizer, f"scaled-{name}") as monitor:
        for step in range(6):
            setup.zero_grad()
            setup.backward(lambda loss, micro, step=step: nan_in_backward(scaler.scale(loss), step, micro))
            norms.append(setups.global_norm(setup.true_norms()) / scaler.get_scale())
            scaler.unscale_(setup.optimizer)
            setup.clip()
            scaler.step(setup.optimizer)
            scaler.update()
        monitor.close(timeout_s=60)
    return {"norms": list(filter(math.isfinite, norms))}


def odd_models():
    setup = setups.Setup()
    setup.data.manual_seed(0)
    if dist.get_rank() == GUILTY:
        setup.net.extra = torch.nn.Linear(2, 2).requires_grad_(False)
    setup.net.spare = torch.nn.Linear(2, 3 + (dist.get_rank() == GUILTY), bias=False).requires_grad_(False)
    return train(setup, "odd-models")


def experts_by_hand():
    setup = setups.Setup()
    torch.manual_seed(dist.get_rank())
    setup.net.head[2] = torch.nn.Linear(5, 1)
    setup.model = setup.watched = setup.net
    setups.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
        setup.net, ["head.2.weight", "head.2.bias"]
    )
    setup.model, setup.optimizer = setups.DistributedDataParallel(setup.net), setup.make_optimizer()
    setup.clip, gathered = lambda: None, setup.true_norms

    def true_norms():
        everyone = [None] * setups.WORLD
        dist.all_gather_object(everyone, gathered())
        return {k: math.hypot(*(one[k] for one in everyone)) if "head.2" in k else v for k, v in everyone[0].items()}

    setup.true_norms = true_norms
    return train(setup, "experts", sharded="head.2.*")


def uneven_inputs(run):
    setup, norms = setups.Ddp(), []
    with gradvitals.attach(setup.watched, setup.optimizer, run) as monitor:
        for _ in range(3):
            with setup.model.join():
                for _ in range(5 - dist.get_rank() % 3):
                    setup.zero_grad()
                    setup.backward(lambda loss, micro: loss)
                    norms.append(math.hypot(*(p.grad.double().norm() for p in setup.net.parameters())))
                    setup.optimizer.step()
        monitor.close(timeout_s=60)
    return {"norms": norms}


def partly_by_hand():
    setup = setups.Setup()
    ignored = [name for name, _ in setup.net.head.named_parameters("head")]
    setups.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(setup.net, ignored)
    setup.model, setup.watched = setups.DistributedDataParallel(setup.net), setup.net

    def reduce(step):
        for parameter in setup.net.head.parameters():
            dist.all_reduce(parameter.grad)

    return train(setup, "partly-by-hand", after_backward=reduce)


def collectives_of_a_clip(name):
    """Ours, and torch's."""
    setup, counts = getattr(setups, name)(), []
    with gradvitals.attach(setup.watched, setup.optimizer, f"counted-{name}") as monitor:
        for clip in (lambda: monitor.clip_grad_norm_(0.1), setup.clip):
            setup.zero_grad()
            setup.backward(lambda loss, micro: loss)
            began = collectives()
            clip()
            counts.append(collectives() - began)
            setup.optimizer.step()
    return counts


def clip_under_fsdp1():
    setup, refusals = setups.Fsdp1(), []
    monitor = gradvitals.attach(setup.net, setup.optimizer, "clip-Fsdp1")
    for _ in range(2):
        try:
            monitor.clip_grad_norm_(0.1)
        except TypeError as error:
            refusals.append(str(error))
        monitor.close()
    return refusals


def clipped_by_hand(name):
    setup = getattr(setups, name)()

    def clip():
        for parameter in setup.optimizer.param_groups[0]["params"]:
            (parameter.grad.to_local() if isinstance(parameter.grad, DTensor) else parameter.grad).mul_(0.1)
        return True

    setup.clip = clip
    return train(setup, f"by-hand-{name}")


def step_inside_backward():
    """DDP lets a hook finalize and step, once it has rebuilt its buckets."""
    setup, norms, steps_in_hooks = setups.DdpFinalizedInBackward(), [], 0
    finalize = setup.finalize

    def finalize_and_step():
        nonlocal steps_in_hooks
        finalize()
        norms.append(setups.global_norm(setup.true_norms()))
        setup.optimizer.step()
        steps_in_hooks += internals.backward_id() != -1

    setup.finalize = finalize_and_step
    with gradvitals.attach(setup.watched, setup.optimizer, "step-in-backward") as monitor:
        for _ in range(6):
            setup.zero_grad()
            loss = setup.backward(lambda loss, micro: loss)
        monitor.close(timeout_s=60)
    dist.all_reduce(mean := torch.tensor(loss / setups.WORLD, dtype=torch.float64))
    return {"norms": norms, "loss": mean.item(), "steps_in_hooks": steps_in_hooks}


def beside_another_model():
    """Its backward comes between DDP's forward and backward, and after an evaluation that has none."""
    setup, other = setups.DdpFinalized(), torch.nn.Linear(1, 1)
    setup.micro_batches = 1

    def train_the_other(loss, step, micro_batch):
        other(torch.full([1], math.nan)).backward()
        return loss

    def evaluate_and_clear():
        setup.model(setup.inputs())
        other(torch.ones(1)).backward()
        setup.optimizer.zero_grad()

    setup.zero_grad = evaluate_and_clear
    return train(setup, "beside-another", spoil=train_the_other)


def lacking(name):
    """torch goes on working, and the agent does not find the name."""
    resolve = internals.resolve
    return mock.patch.object(internals, "resolve", lambda target: None if target.endswith(name) else resolve(target))


def with_missing_hooks():
    for name, setup in MISSING_HOOKS.items():
        with lacking(name):
            yield f"without-{name}", train(getattr(setups, setup)(), f"without-{name}")
    with lacking("main_hook"):
        uneven_inputs("without-main_hook")
    with lacking(("main_hook", *(name for name, setup in MISSING_HOOKS.items() if setup != "DdpNoSync"))):
        yield "without-the-others", train(setups.DdpNoSync(), "without-the-others")


def on_a_device():
    with accelerator.using("simulated") as device:
        for name in ON_A_DEVICE:
            yield f"far-{name}", train(getattr(setups, name)(), f"far-{name}")
            if name in BLAMED:
                train(getattr(setups, name)(), f"nan-far-{name}", spoil=nan_in_backward)
        yield "clip-far-Fsdp2", train(setups.Fsdp2(), "clip-far-Fsdp2", own_clip=0.1)
        setup = setups.Fsdp2()
        with gradvitals.attach(setup.watched, setup.optimizer, "far-empty-shards") as monitor:
            setup.backward(lambda loss, micro: loss)
            norm = monitor.clip_grad_norm_(1e3, parameters=setup.net.head[2].bias).item()  # one value, on rank 0
        yield "far-empty-shards", [norm, setup.true_norms()["head.2.bias"]]
    assert not device.waits, device.waits


def main(folder):
    dist.init_process_group("gloo")
    truths = {name: healthy(name) for name in HEALTHY}
    for run, setup, options in faults():
        truths[run] = train(setup, run, **options)
    for name, scaler in (("Ddp", torch.amp.GradScaler), ("Fsdp2", torch.amp.GradScaler), ("Fsdp1", ShardedGradScaler)):
        truths[f"scaled-{name}"] = scaled(name, scaler("cpu"))
    truths |= {"odd-models": odd_models(), "experts": experts_by_hand()}
    truths |= {"joined": uneven_inputs("joined"), "partly-by-hand": partly_by_hand()}
    truths |= {f"clip-{name}": train(getattr(setups, name)(), f"clip-{name}", own_clip=0.1) for name in OWN_CLIP}
    truths["adaptive"] = train(
        setups.Fsdp2(), "adaptive", 24, lambda loss, step, _: loss * (50 if step == 22 else 1), own_clip="adaptive"
    )
    truths["clip-collectives"] = {name: collectives_of_a_clip(name) for name in ("Ddp", "Fsdp2", "Hsdp")}
    truths |= {"clip-Fsdp1": clip_under_fsdp1()} | dict(on_a_device())
    truths |= {f"by-hand-{name}": clipped_by_hand(name) for name in CLIPPED_BY_HAND}
    truths |= {"step-in-backward": step_inside_backward(), "beside-another": beside_another_model()}
    truths |= dict(with_missing_hooks())
    gc.collect()
    assert not log.caught, log.caught
    if dist.get_rank() == 0:
        (folder / "truths.json").write_text(json.dumps(truths))
    dist.barrier()
    os._exit(0)  # gloo's own teardown can abort


if __name__ == "__main__":
    main(Path(sys.argv[1]))
