"""For `torchrun -m gradvitals.run`: trains each DeepSpeed case as a run of its own, and writes down what was true.

Takes an output folder, and then the names of the cases if not all are wanted.
"""

import gc
import json
import math
import os
import runpy
import sys
import weakref
from pathlib import Path
from unittest import mock

import deepspeed
import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.state import AcceleratorState
from deepspeed.accelerator import get_accelerator
from deepspeed.moe.layer import MoE
from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
from deepspeed.runtime.zero.offload_config import DeepSpeedZeroOffloadOptimizerConfig
from torch import nn

import accelerator
import gradvitals
import hugging_face
import lit
from deepspeed_cases import GUILTY, HEALTHY, LIMIT, LONG, OFFLOAD, ON_DEVICE, SPOILED, config
from gradvitals import log
from gradvitals.integrations import lightning, transformers
from jobs import named

WORLD = 2
HALF_AUTOCAST = {"torch_autocast": {"enabled": True, "dtype": "float16"}}


class Net(nn.Module):
    """Its sizes leave shards uneven, and some empty. One layer is frozen, and two share a weight."""

    def __init__(self, idle=False):
        super().__init__()
        self.frozen, self.up = nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 13)
        self.body = named(first=nn.Linear(13, 13), act=nn.GELU(), second=nn.Linear(13, 13))
        self.body.second.weight = self.body.first.weight
        self.head, self.idle = nn.Linear(13, 1), nn.Linear(3, 3) if idle else None

    def forward(self, inputs):
        return self.head(self.body(nn.functional.gelu(self.up(self.frozen(inputs)))))


def in_groups(net):
    trained = [p for p in net.parameters() if p.requires_grad]
    return [
        {"params": [p for p in trained if p.ndim != 2], "lr": 2e-2},
        {"params": [p for p in net.parameters() if p.ndim == 2]},
    ]


class Job:
    """The reference is made from autograd's own gradients, in float64, and owes nothing to DeepSpeed's buffers."""

    def __init__(self, settings, *, idle=False, groups=in_groups, fused=False, direct=False):
        torch.manual_seed(0)
        self.net, self.direct = Net(idle), direct
        self.sums = {n: torch.zeros(p.shape).double() for n, p in self.net.named_parameters() if p.requires_grad}
        self.optimizer = (Fused if fused else torch.optim.AdamW)(groups(self.net), 1e-2)
        self.initialize(settings)
        assert isinstance(self.engine.optimizer, FP16_Optimizer) == fused
        self.data = torch.Generator().manual_seed(dist.get_rank())
        for name, total in self.sums.items():
            self.net.get_parameter(name).register_hook(lambda gradient, total=total: (total.add_(gradient), None)[1])
        self.factor = 1.0  # that backward multiplied the step's loss by
        self.applied = []  # this rank's squares, as the inner optimizer was given them
        self.engine.basic_optimizer.register_step_pre_hook(lambda *call, applied=self.applied: weigh(call[0], applied))

    def initialize(self, settings):
        self.engine, self.optimizer, *_ = deepspeed.initialize(
            model=self.net, optimizer=self.optimizer, config=settings
        )

    def loss(self):
        inputs = torch.randn(16, 8, generator=self.data)
        outputs = self.engine(inputs.to(self.net.up.weight.dtype))
        return (outputs.float() - 3 * inputs[:, :1] - 1).square().mean()

    def backward(self, spoil=None):
        loss, count = self.loss(), self.engine.gradient_accumulation_steps()
        loss.register_hook(lambda seed: setattr(self, "factor", seed.item() * (1 if self.direct else count)))
        self.run_backward(spoil(loss) if spoil else loss)
        return loss.item() / count

    def run_backward(self, loss):
        self.engine.scale(loss).backward() if self.direct else self.engine.backward(loss)

    def step(self, spoil=None):
        loss, count = 0.0, self.engine.gradient_accumulation_steps()
        for micro_batch in range(count):
            loss += self.backward(spoil if micro_batch == 0 else None)
            self.end_micro_batch(is_last=micro_batch == count - 1)
        applied = sum(self.applied) / (1 if self.engine.zero_optimization() else WORLD)
        flat = torch.cat([torch.tensor([loss / WORLD, applied]).double(), *(t.flatten() for t in self.sums.values())])
        dist.all_reduce(flat)
        parts = flat[2:].split([total.zero_().numel() for total in self.sums.values()])
        norms = {name: part.norm().item() / WORLD / self.factor for name, part in zip(self.sums, parts, strict=True)}
        self.applied.clear()
        return {
            "parameters": norms,
            "norm": math.hypot(*norms.values()),
            "reported": float(self.engine.get_global_grad_norm() or 0),
            "loss": flat[0].item(),
            "applied": flat[1].sqrt().item(),
            "skipped": not self.engine.was_step_applied(),
            "scale": self.factor,
        }

    def end_micro_batch(self, is_last):
        if is_last or self.engine.managed_gradient_accumulation():
            self.engine.step()

    def weights(self):
        return [getattr(p, "ds_tensor", p).tolist() for p in self.net.parameters()]


class Fused(deepspeed.ops.adam.FusedAdam):
    """DeepSpeed picks its flat 16-bit wrapper by this class. torch does the update, so that no op has to be built."""

    def __init__(self, groups, rate):
        torch.optim.Optimizer.__init__(self, groups, {"lr": rate})
        self.set_grad_none = True

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.sub_(parameter.grad, alpha=group["lr"])


def weigh(optimizer, squares):
    gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    squares += [gradient.double().square().sum().item() for gradient in gradients]


def collectives():
    return sum(group._get_sequence_number_for_group() for group in dist.distributed_c10d._world.pg_map)


def train(job, run, steps, spoil=None, *arguments, **options):
    """With no `run`, nothing is attached. `spoil` gets the step's number and its first loss."""
    began = collectives()
    monitor = run and gradvitals.attach(job.engine, *arguments, run=run, **options)
    truths = [job.step(spoil and (lambda loss, step=step: spoil(step, loss))) for step in range(steps)]
    monitor and monitor.close(timeout_s=60)
    return {"steps": truths, "trace": [job.weights(), collectives() - began]}


def healthy(name):
    settings, options = HEALTHY[name]
    unwatched, watched = (train(Job(settings, **options), run, 4) for run in (None, name))
    dist.all_reduce(unchanged := torch.tensor(int(unwatched["trace"] == watched["trace"])), dist.ReduceOp.MIN)
    return {"steps": watched["steps"], "unchanged": bool(unchanged), "collectives": watched["trace"][1]}


def nan_in_backward(step, loss):
    """Only the rank's backward is bad: no loss gives it away."""
    if (dist.get_rank(), step) == (GUILTY, 3):
        loss = loss * 1
        loss.register_hook(lambda gradient: gradient * math.nan)
    return loss


def louder(step, loss):
    return loss * (100 if dist.get_rank() == GUILTY and step >= 5 else 1)


def nan_in_forward(job):
    def spoil(module, inputs, output):
        return output * math.nan if (dist.get_rank(), job.engine.global_steps) == (GUILTY, 3) else None

    job.net.up.register_forward_hook(spoil)
    return job


def stopped_at_a_nan(run):
    job = nan_in_forward(Job(config(2)))
    with gradvitals.attach(job.engine, run=run):
        for _ in range(3):
            job.step()
        job.backward()


def resumed(run, folder, **options):
    saved, job = Job(config(2)), Job(config(2))
    train(saved, None, 5)
    saved.engine.save_checkpoint(folder / run)
    with gradvitals.attach(job.engine, job.optimizer, run, **options):
        job.engine.load_checkpoint(folder / run)
        return {"steps": [job.step() for _ in range(3)]}


def clipped_by_hand(run):
    job = Job(config(0, {"gradient_accumulation_steps": 1}))
    job.end_micro_batch = lambda is_last: (nn.utils.clip_grad_norm_(job.net.parameters(), LIMIT), job.engine.step())
    return train(job, run, 3)


def two_engines(run):
    jobs = {run: Job(config(2)), f"{run}-other": Job(config(2, {"gradient_accumulation_steps": 3}))}
    monitors = [gradvitals.attach(job.engine, run=name) for name, job in jobs.items()]
    steps = [[job.step() for job in jobs.values()] for _ in range(3)]
    for monitor in monitors:
        monitor.close(timeout_s=60)
    return dict(zip(jobs, zip(*steps, strict=True), strict=True))


class Accelerated(Job):
    def initialize(self, settings):
        AcceleratorState._reset_state(reset_partial_state=True)  # a Trainer's
        self.accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=settings))
        self.engine, self.optimizer = self.accelerator.prepare(self.net, self.optimizer)

    def backward(self, spoil=None):
        with self.accelerator.accumulate(self.engine):
            return super().backward(spoil)

    def run_backward(self, loss):
        self.accelerator.backward(loss)

    def end_micro_batch(self, is_last):
        self.optimizer.step()


def accelerated(run):
    job = Accelerated(config(2))
    return train(job, run, 4, None, job.optimizer)


def unedited(run, jobs, steps=3):
    with mock.patch.dict(os.environ, GRADVITALS_RUN=run):
        return list(zip(*[[job.step() for job in jobs] for _ in range(steps)], strict=True))


def around_the_engine(job):
    """The loop calls the module, and before that a teacher, whose engine has no optimizer."""
    teacher = deepspeed.initialize(model=nn.Linear(8, 1), config=config(0))[0]

    def loss():
        targets = teacher(inputs := torch.randn(16, 8, generator=job.data)).detach()
        return (job.net(inputs) - targets).square().mean()

    job.loss = loss
    return job


def after_five_steps(job):
    job.engine.global_steps = 5  # as `load_checkpoint` does
    return job


def with_trainer(run, folder, stage, *others, watched=True, **arguments):
    """With 3 micro-batches a step, every second step has only the one that is left of the epoch."""
    automatic = dict.fromkeys(
        ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"], "auto"
    )
    callbacks = [transformers.GradvitalsCallback(run, stop_on="non_finite"), *others] if watched else []
    usual = {"gradient_accumulation_steps": 3, "optim": "adamw_torch", "max_steps": 4}
    resume, settings = arguments.pop("resume", None), config(stage, automatic | arguments.pop("more", {}))
    trainer = hugging_face.make_trainer(folder, *callbacks, deepspeed=settings, **usual | arguments)
    with mock.patch.dict(os.environ, GRADVITALS_RUN=run):
        trainer.train(resume_from_checkpoint=resume)
    assert isinstance(trainer.model_wrapped, deepspeed.DeepSpeedEngine)
    dist.barrier()
    logs = {name: hugging_face.logged(trainer, name) for name in ("grad_norm", "loss")}
    return logs | {"checkpoints": hugging_face.checkpoints(folder)}


class OnTheCpu(pl.strategies.DeepSpeedStrategy):
    """Lightning's own asks for CUDA, and for a device with a number."""

    root_device = torch.device("cpu", 0)

    def setup_environment(self):
        self.set_world_ranks()


def with_lightning(run, folder, stage):
    class Model(lit.Automatic):
        def on_before_optimizer_step(self, optimizer):
            pass

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.norms += [float(self.trainer.model.get_global_grad_norm())] if batch_idx % 2 else []

    strategy = OnTheCpu(stage=stage, reduce_bucket_size=150, allgather_bucket_size=1000)
    lit.fit_on_two_ranks(
        folder, model := Model(), lightning.GradvitalsCallback(run, stop_on="non_finite"), strategy=strategy
    )
    return model.norms


def refusals(run):
    def engine_of(settings, model=None, **options):
        model = model or Net()
        optimizer = options.pop("optimizer", torch.optim.AdamW(model.parameters()))
        return deepspeed.initialize(model=model, optimizer=optimizer, config=settings, **options)[0]

    def refusal(*arguments):
        with pytest.raises((RuntimeError, TypeError, ValueError)) as raised:
            gradvitals.attach(*arguments, run=run)
        return str(raised.value)

    engine, net = engine_of(config(3)), Net()
    found = {
        "module": refusal(engine.module, engine.optimizer),
        "inner": refusal(engine.module, engine.basic_optimizer),
        "foreign": refusal(engine, torch.optim.SGD(Net().parameters())),
        "inference": refusal(engine_of(config(3), optimizer=None)),
        "autocast": refusal(engine_of(config(2, HALF_AUTOCAST))),
        "muon": refusal(
            engine_of(
                config(2, {"optimizer": {"type": "Muon", "params": {"torch_adam": True}}}),
                net,
                optimizer=None,
                model_parameters=net.parameters(),
            )
        ),
    }
    with mock.patch.object(deepspeed, "__version__", "0.17.2"):
        found["old"] = refusal(engine)
    nvme = DeepSpeedZeroOffloadOptimizerConfig(device="nvme")  # a real one needs an op to be built
    with mock.patch.object(engine._config.zero_config, "offload_optimizer", nvme):
        found["nvme"] = refusal(engine)
    with mock.patch.dict(vars(engine.optimizer)):
        del engine.optimizer.averaged_gradients
        found["private"] = refusal(engine)
    engine.optimizer.__class__ = type("CustomOptimizer", (type(engine.optimizer),), {})
    found["unknown"] = refusal(engine)
    found["experts"] = refusal(engine_of(config(0), MoE(8, nn.Linear(8, 8), num_experts=2)))
    split = {"autotp_size": 2, "partition_config": {"layer_specs": [{"patterns": [".*"], "partition_type": "column"}]}}
    found["tensor"] = refusal(engine_of(config(0, {"tensor_parallel": split}), nn.Sequential(nn.Linear(8, 8))))
    return found


def pipeline(run):
    stages = deepspeed.PipelineModule([nn.Linear(8, 8), nn.Linear(8, 8)], num_stages=2, loss_fn=nn.MSELoss())
    engine = deepspeed.initialize(model=stages, optimizer=torch.optim.AdamW(stages.parameters()), config=config(0))[0]
    with pytest.raises(RuntimeError) as raised:
        gradvitals.attach(engine, run=run)
    return str(raised.value)


def closed(run):
    """What is left of the agent on DeepSpeed's objects and classes."""

    def state():
        holders = [job.engine, job.optimizer, job.net, *job.net.parameters()]
        hooks = (
            job.engine.basic_optimizer._optimizer_step_pre_hooks,
            job.engine.basic_optimizer._optimizer_step_post_hooks,
        )
        classes = [dict(vars(type(holder))) for holder in holders[:2]]
        return [sorted(vars(holder)) for holder in holders], classes, [list(one) for one in hooks]

    job = Job(config(3))
    job.step()
    before, monitor = state(), gradvitals.attach(job.engine, run=run)
    job.step()
    during = state()
    monitor.close(timeout_s=60)
    job.step()
    return {"was_changed": during != before, "is_restored": state() == before}


def freed(run):
    job = Job(config(0))
    gradvitals.attach(job.engine, run=run)
    job.step()
    engine = weakref.ref(job.engine)
    del job
    gc.collect()
    return engine() is None


def on_device(run):
    with accelerator.using("simulated") as device:
        return train(Job(HEALTHY[run.removeprefix("device-")][0]), run, 12) | {"waits": device.waits}


def too_early(run):
    class Early(Job):
        def initialize(self, settings):
            self.monitor = gradvitals.attach(self.net, self.optimizer, run)
            super().initialize(settings)

    train(job := Early(config(int(run[-1]))), None, 3)
    job.monitor.close(timeout_s=60)


def bypassed(run):
    job = Job(config(2, **OFFLOAD))
    job.optimizer._update_scale = job.optimizer.loss_scaler.update_scale
    return train(job, run, 3)


def noted(run):
    job = Job(config(1))
    with gradvitals.attach(job.engine, run=run) as monitor:
        job.step(lambda loss: (monitor.note(loss=1.5, batch="seventh"), loss)[1])


def example(run):
    script = str(Path(__file__).parents[2] / "examples/train_deepspeed.py")
    arguments = [script, "--stage", "3", "--steps", "16", "--nan-at", "4"]
    with mock.patch.object(sys, "argv", arguments), mock.patch.dict(os.environ, GRADVITALS_RUN=run):
        runpy.run_path(script)["main"]()


def without_head(net):
    return [{"params": [p for name, p in net.named_parameters() if p.requires_grad and "head" not in name]}]


def head_at_rest(net):
    return [*without_head(net), {"params": list(net.head.parameters()), "lr": 0.0}]


def cases(folder):
    """Each takes the name of its run."""
    # First, since `gradvitals.run` leaves the job at its first `attach`.
    yield "unedited-flat", lambda run: unedited(run, [Job(HEALTHY["0-bf16"][0])])
    yield "unedited-resumed", lambda run: unedited(run, [after_five_steps(Job(config(3)))])
    yield "unedited-around", lambda run: unedited(run, [around_the_engine(Job(config(2)))])
    yield "unedited-pair", lambda run: unedited(run, [Job(config(1)), Job(HEALTHY["2-fp16"][0])])
    yield "unedited-trainer", lambda run: with_trainer(run, folder, 3, watched=False)
    yield "unedited-refused", lambda run: unedited(run, [Job(config(2, HALF_AUTOCAST))])
    yield from ((name, healthy) for name in HEALTHY)
    for name in LONG:
        yield f"long-{name}", lambda run, name=name: train(Job(HEALTHY[name][0]), run, 45)
    for name in SPOILED:
        yield f"nan-{name}", lambda run, name=name: train(Job(HEALTHY[name][0]), run, 5, nan_in_backward)
    yield (
        "nan-for-good",
        lambda run: train(Job(config(2)), run, 14, lambda step, loss: nan_in_backward(min(step, 3), loss)),
    )
    yield (
        "nan-in-forward",
        lambda run: train(nan_in_forward(Job(config(3, stage3_param_persistence_threshold=0))), run, 5),
    )
    for stage in range(4):
        yield f"loud-{stage}", lambda run, stage=stage: train(Job(config(stage)), run, 20, louder)
    yield from ((f"device-{name}", on_device) for name in ON_DEVICE)
    yield from {"example": example, "stopped": stopped_at_a_nan, "bypassed": bypassed, "noted": noted}.items()
    searching = {"fp16": {"enabled": True, "initial_scale_power": 18, "loss_scale_window": 4, "hysteresis": 1}}
    for stage in (2, 3):
        yield f"scaled-{stage}", lambda run, stage=stage: train(Job(config(stage, searching)), run, 16)
        yield f"too-early-{stage}", too_early
        yield f"left-out-{stage}", lambda run, stage=stage: train(Job(config(stage), groups=without_head), run, 32)
        yield f"at-rest-{stage}", lambda run, stage=stage: train(Job(config(stage), groups=head_at_rest), run, 32)
    yield "chosen", lambda run: train(Job(config(2)), run, 2, exclude="body.*")
    yield "resumed", lambda run: resumed(run, folder)
    yield "renumbered", lambda run: resumed(run, folder, step=100)
    yield from {"by-hand": clipped_by_hand, "two": two_engines, "closed": closed, "freed": freed}.items()
    for stage in (2, 3):
        yield f"lightning-{stage}", lambda run, stage=stage: with_lightning(run, folder, stage)
        yield f"trainer-{stage}", lambda run, stage=stage: with_trainer(run, folder, stage)
    saving = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1, "max_steps": 6, "bf16": True}
    saving["more"] = {"bf16": HEALTHY["2-bf16-unchecked"][0]["bf16"]}
    yield (
        "trainer-stopped",
        lambda run: with_trainer(
            run, folder / "saved", 2, hugging_face.Poison(3 if dist.get_rank() == GUILTY else None), **saving
        ),
    )
    yield "trainer-resumed", lambda run: with_trainer(run, folder / "saved", 2, resume=True, **saving)
    # Last, since they leave process groups and settings behind.
    yield from {"accelerated": accelerated, "refusals": refusals, "pipeline": pipeline}.items()


def main(folder, *only):
    deepspeed.ops.__compatible_ops__ = {}  # or it builds a shared-memory op, for minutes
    get_accelerator().is_fp16_supported = lambda: True  # torch runs it on any CPU, if slowly
    deepspeed.init_distributed("gloo")
    truths = {run: case(run) for run, case in cases(Path(folder)) if run in only or not only}
    assert not log.caught, log.caught
    if dist.get_rank() == 0:
        (Path(folder) / "truths.json").write_text(json.dumps(truths))
    dist.barrier()
    os._exit(0)  # gloo's own teardown can abort


if __name__ == "__main__":
    main(*sys.argv[1:])
