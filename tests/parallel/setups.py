"""Ways to spread one small model over four ranks. Each can also gather its true gradient, by collectives."""

import contextlib
import math
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import fsdp, pipelining
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard, parallel
from torch.nn import LayerNorm, Linear, Sequential, Tanh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from gradvitals.pytorch.parameters import Parameters
from gradvitals.pytorch.probe import Probe

WORLD = 4
_meshes = {}


def mesh(**sizes):
    key = tuple(sizes.items())
    if key not in _meshes:
        _meshes[key] = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    return _meshes[key]


@contextlib.contextmanager
def reducing():
    """On a GPU, another stream would be writing the gradients, so the agent must not read them."""

    def refuse(*arguments):
        raise AssertionError("gradients were read before their reduction had ended")

    with mock.patch.object(Parameters, "locate_gradients", refuse), mock.patch.object(Probe, "sees_non_finite", refuse):
        yield


class Net(torch.nn.Module):
    """Over four ranks, `head` has uneven shards and empty ones."""

    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = LayerNorm(8), Linear(8, 12), Linear(12, 8)
        self.head = Sequential(Linear(8, 5), Tanh(), Linear(5, 1))

    def forward(self, x):
        return self.head(self.down(self.up(self.norm(x)).tanh()))


class Setup:
    """With no more said, plain replicas that nothing synchronises."""

    data_rank = property(lambda self: dist.get_rank())
    micro_batches = 2

    def __init__(self):
        torch.manual_seed(0)
        self.net = self.model = self.watched = self.make_net()
        self.data = torch.Generator().manual_seed(self.data_rank)
        self.wrap()
        self.optimizer = self.make_optimizer()

    def make_net(self):
        return Net()

    def wrap(self):
        pass

    def after_attach(self):
        pass

    def make_optimizer(self):
        return torch.optim.SGD(self.watched.parameters(), 0.01, foreach=False)

    def syncing(self, last):
        return contextlib.nullcontext()

    def inputs(self):
        return torch.randn(4, 4, 8, generator=self.data)

    def loss(self):
        inputs = self.inputs()
        return (self.model(inputs) - 3 * inputs[..., :1]).square().mean()

    def backward(self, spoil):
        """Returns the rank's loss. `spoil` may tamper with a micro-batch's."""
        total = 0.0
        for micro_batch in range(self.micro_batches):
            with self.syncing(micro_batch == self.micro_batches - 1):
                loss = spoil(self.loss() / self.micro_batches, micro_batch)
                loss.backward()
            total += loss.item()
        return total

    def gradients(self):
        found = {name: p.grad for name, p in self.net.named_parameters() if p.grad is not None}
        return {name: (g.double().full_tensor() if isinstance(g, DTensor) else g) for name, g in found.items()}

    def true_norms(self):
        return {name: gradient.double().norm().item() for name, gradient in self.gradients().items()}

    def clip(self):
        return torch.nn.utils.clip_grad_norm_(self.watched.parameters(), 0.1)

    def zero_grad(self):
        self.optimizer.zero_grad()


class ByHand(Setup):
    def backward(self, spoil):
        loss = super().backward(spoil)
        for parameter in self.net.parameters():
            dist.all_reduce(parameter.grad)
            parameter.grad /= WORLD
        return loss


class Ddp(Setup):
    options = property(lambda self: {})

    def wrap(self):
        self.model = self.watched = DistributedDataParallel(self.net, **self.options)


class DdpNoSync(Ddp):
    def syncing(self, last):
        return contextlib.nullcontext() if last else self.model.no_sync()


class DdpBucketViews(DdpNoSync):
    options = property(lambda self: {"gradient_as_bucket_view": True, "bucket_cap_mb": 1e-4})

    def zero_grad(self):
        self.optimizer.zero_grad(set_to_none=False)


class DdpStaticGraph(Ddp):
    options = property(lambda self: {"static_graph": True})


class DdpFinalized(DdpNoSync):
    """The reduction ends after backward has returned."""

    def wrap(self):
        super().wrap()
        self.model.require_manual_backward_finalization = True

    def syncing(self, last):
        return reducing() if last else self.model.no_sync()

    def backward(self, spoil):
        loss = super().backward(spoil)
        self.model.finalize_backward()
        return loss


class DdpFinalizedBucketViews(DdpFinalized, DdpBucketViews):
    pass


class DdpFinalizedInBackward(DdpFinalized):
    """A hook on the inputs runs last, when all of DDP's buckets are ready."""

    syncing = DdpNoSync.syncing

    def inputs(self):
        inputs = super().inputs().requires_grad_().clone()
        inputs.grad_fn.register_hook(self.finalize_if_allowed)
        return inputs

    def finalize_if_allowed(self, *gradients):
        if self.model.require_backward_grad_sync and not self.model.should_finalize_after_backward:
            self.finalize()

    def finalize(self):
        self.model.finalize_backward()
        self.is_finalized = True

    def backward(self, spoil):
        self.is_finalized = False
        loss = DdpNoSync.backward(self, spoil)
        if not self.is_finalized:
            self.finalize()
        return loss


class Experts(Net):
    def __init__(self):
        super().__init__()
        self.expert, self.idle = Linear(8, 8), Linear(8, 8)

    def forward(self, x):
        return super().forward(self.expert(x) if dist.get_rank() == 2 else x)


class DdpUnused(DdpNoSync):
    options = property(lambda self: {"find_unused_parameters": True})

    def make_net(self):
        return Experts()


class Checkpointed(Net):
    def forward(self, x):
        return checkpoint(super().forward, x.clone().requires_grad_(), use_reentrant=True)


class DdpReentrant(DdpNoSync):
    def make_net(self):
        return Checkpointed()


class DdpAfterAttach(Setup):
    def after_attach(self):
        self.model = DistributedDataParallel(self.net)


class DdpInnerModule(Setup):
    def wrap(self):
        self.model = DistributedDataParallel(self.net)


class DdpCompiled(Ddp):
    def wrap(self):
        torch.compiler.reset()
        self.model = self.watched = torch.compile(DistributedDataParallel(self.net), backend="eager")


class Zero(DdpNoSync):
    def make_optimizer(self):
        return ZeroRedundancyOptimizer(self.model.parameters(), torch.optim.Adam, lr=0.01)


class Fsdp2(Setup):
    options = property(lambda self: {"mesh": mesh(dp=WORLD)})

    def wrap(self):
        for module in (self.net.up, self.net.head, self.net):
            fsdp.fully_shard(module, **self.options)

    def zero_grad(self):
        super().zero_grad()
        with torch.no_grad():  # an evaluation leaves the root's unsharded parameters in the model
            self.model(torch.ones(4, 4, 8))

    def true_norms(self):
        self.net.reshard()
        return super().true_norms()


class Fsdp2NoSync(Fsdp2):
    options = property(
        lambda self: {
            "mesh": mesh(dp=WORLD),
            "mp_policy": fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.float32),
        }
    )

    def make_net(self):
        net = Net()
        net.head = checkpoint_wrapper(net.head)
        net.down.register_forward_pre_hook(lambda module, args: args[0].bfloat16())
        return net

    def syncing(self, last):
        self.model.set_requires_gradient_sync(last)
        self.model.set_reshard_after_backward(last)
        return contextlib.nullcontext()

    def true_norms(self):
        return {name.replace("_checkpoint_wrapped_module.", ""): x for name, x in super().true_norms().items()}


class Fsdp2Finalized(Fsdp2):
    """Each micro-batch is reduced, and the loop waits for them all at the end."""

    def wrap(self):
        super().wrap()
        self.model.set_manual_backward_finalization(True)

    def backward(self, spoil):
        with reducing():
            loss = super().backward(spoil)
            handle = self.model.finalize_backward(async_op=True)
        handle.wait()
        return loss


class Fsdp2FinalizedNoSync(Fsdp2):
    """One unit, whose inputs take no gradient, so all of its reduction comes after backward."""

    def wrap(self):
        fsdp.fully_shard(self.net, **self.options).set_manual_backward_finalization(True)

    def backward(self, spoil):
        self.model.set_requires_gradient_sync(False)
        with reducing():
            loss = super().backward(spoil)
        self.model.set_requires_gradient_sync(True)
        self.model.finalize_backward()
        return loss


class Fsdp2LastBackward(Fsdp2):
    def syncing(self, last):
        self.model.set_is_last_backward(last)
        return contextlib.nullcontext() if last else reducing()


class Fsdp2AfterAttach(Fsdp2):
    def wrap(self):
        pass

    def after_attach(self):
        super().wrap()
        self.optimizer.param_groups[0]["params"] = list(self.net.parameters())


class Hsdp(Fsdp2):
    options = property(lambda self: {"mesh": mesh(replicate=2, shard=2)})


class Fsdp1(Setup):
    options = property(lambda self: {})

    def wrap(self):
        self.model = self.watched = fsdp.FullyShardedDataParallel(
            self.net, device_id=torch.device("cpu"), auto_wrap_policy=ModuleWrapPolicy([Sequential]), **self.options
        )

    def true_norms(self):
        norms = {}
        for wrapper in fsdp.FullyShardedDataParallel.fsdp_modules(self.model):
            flat, group = wrapper._flat_param, wrapper.process_group
            whole = flat.grad
            if wrapper.sharding_strategy != fsdp.ShardingStrategy.NO_SHARD:
                shards = [torch.empty_like(flat.grad) for _ in range(group.size())]
                dist.all_gather(shards, flat.grad, group)
                whole = torch.cat(shards)
            pieces = whole[: sum(flat._numels_with_padding)].split(flat._numels_with_padding)
            pieces = [piece for piece, padding in zip(pieces, flat._is_padding_mask, strict=True) if not padding]
            prefix = "" if wrapper is self.model else "head."
            norms |= {prefix + name: x.double().norm().item() for name, x in zip(flat._fqns, pieces, strict=True)}
        return norms

    def clip(self):
        return self.model.clip_grad_norm_(0.1)


class Fsdp1OriginalParameters(Fsdp1):
    options = property(lambda self: {"use_orig_params": True, "sharding_strategy": fsdp.ShardingStrategy.SHARD_GRAD_OP})

    def syncing(self, last):
        return contextlib.nullcontext() if last else self.model.no_sync()


class Fsdp1Hybrid(Fsdp1):
    options = property(
        lambda self: {
            "device_mesh": mesh(replicate=2, shard=2),
            "sharding_strategy": fsdp.ShardingStrategy.HYBRID_SHARD,
        }
    )


class Fsdp1NoShard(Fsdp1):
    options = property(lambda self: {"sharding_strategy": fsdp.ShardingStrategy.NO_SHARD})


class TensorParallel(Setup):
    """Shards, a Replicate bias and plain tensors, a mixture that torch's own clip refuses."""

    data_rank = 0

    def plan(self):
        return {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}

    def wrap(self):
        parallel.parallelize_module(self.net, mesh(tp=WORLD), self.plan())

    def clip(self):
        return None


class SequenceParallel(TensorParallel):
    """The gradients of `norm` are Partial."""

    def plan(self):
        self.net.norm.register_forward_pre_hook(lambda module, args: args[0].chunk(WORLD, 1)[dist.get_rank()])
        return {
            "norm": parallel.SequenceParallel(),
            "up": parallel.ColwiseParallel(input_layouts=Shard(1)),
            "down": parallel.RowwiseParallel(output_layouts=Replicate()),
        }

    def true_norms(self):
        assert self.net.norm.weight.grad.placements[0].is_partial()
        return super().true_norms()


class Fsdp2AndTensorParallel(TensorParallel):
    data_rank = property(lambda self: dist.get_rank() // 2)

    def wrap(self):
        parallel.parallelize_module(self.net, mesh(dp=2, tp=2)["tp"], self.plan())
        fsdp.fully_shard(self.net, mesh=mesh(dp=2, tp=2)["dp"])


class Pipeline(Setup):
    """Every stage has the same names."""

    schedule_type, stages_per_rank, scale_grads = pipelining.ScheduleGPipe, 1, True
    group = None

    def make_net(self):
        torch.manual_seed(dist.get_rank(self.group))
        parts = [Sequential(Linear(8, 8), Tanh()) for _ in range(self.stages_per_rank)]
        return torch.nn.ModuleList(parts) if len(parts) > 1 else parts[0]

    def after_attach(self):
        rank, size = dist.get_rank(self.group), dist.get_world_size(self.group)
        parts = list(self.net) if self.stages_per_rank > 1 else [self.net]
        self.parts = {rank + size * i: part for i, part in enumerate(parts)}
        count, cpu = size * len(parts), torch.device("cpu")
        stages = [pipelining.PipelineStage(part, i, count, cpu, group=self.group) for i, part in self.parts.items()]
        self.is_last = stages[-1].is_last
        given = stages if len(stages) > 1 else stages[0]
        self.schedule = self.schedule_type(given, 4, torch.nn.functional.mse_loss, scale_grads=self.scale_grads)

    def backward(self, spoil):
        inputs = self.inputs().flatten(0, 1)
        losses = []
        self.schedule.step(
            *[inputs][: 0 in self.parts], **({"target": inputs, "losses": losses} if self.is_last else {})
        )
        total = sum(loss.item() for loss in losses) / (4 if self.scale_grads else 1)
        return total * dist.get_world_size(self.group)  # the other stages add 0

    def true_norms(self):
        self.net = torch.nn.ModuleDict({f"stage{i}": part for i, part in self.parts.items()})
        everyone = [None] * WORLD
        dist.all_gather_object(everyone, super().true_norms())
        return {name: norm for norms in everyone for name, norm in norms.items()}

    def clip(self):
        return None


class Pipeline1F1B(Pipeline):
    schedule_type = pipelining.Schedule1F1B


class PipelineZeroBubble(Pipeline):
    schedule_type, stages_per_rank = pipelining.ScheduleInterleavedZeroBubble, 2


class PipelineAndFsdp2(Pipeline):
    group = property(lambda self: mesh(pp=2, dp=2)["pp"].get_group())
    data_rank = property(lambda self: dist.get_rank() % 2)

    def wrap(self):
        for part in self.net if self.stages_per_rank > 1 else [self.net]:
            fsdp.fully_shard(part, mesh=mesh(pp=2, dp=2)["dp"])


class PipelineInterleavedAndFsdp2(PipelineAndFsdp2):
    """Nothing scales its gradients, so a stage ends as its reduction does."""

    schedule_type, stages_per_rank, scale_grads = pipelining.ScheduleInterleaved1F1B, 2, False


def global_norm(norms):
    return math.hypot(*norms.values())
