"""The zoo: small models that really fail, and the one incident that each must give."""

import math
from dataclasses import dataclass

import torch
from torch import nn

from jobs import Job, gpt2, language_loss, mlp, named, regression, tokens, warmed_up, with_lora

ONSET = 15  # of the faults that do not begin at step 0


@dataclass
class Fault:
    title: str
    make: object
    kind: str
    where: str | None
    words: str  # that the message holds
    phase: str | None = None
    step: int | None = 0  # None where the model takes its own time
    severity: str = "warning"


FAULTS = {}


def fault(title, kind, where, words, **expected):
    def register(make):
        FAULTS[make.__name__] = Fault(title, make, kind, where, words, **expected)

    return register


def nan(title, phase, where, words, step=ONSET):
    return fault(title, "non_finite", where, words, phase=phase, step=step, severity="critical")


def once(number, job, change):
    """The job, with a change made just before that step."""
    usual = job.step
    job.step = lambda at: (at == number and torch.no_grad()(change)(), usual(at))
    return job


def mlp_job(model=None, **options):
    model = model or mlp()
    return Job(model, lambda step: regression(model), **options)


@nan("A fully masked attention row", "forward", "attention", "fully masked row")
def masked_row():
    model = nn.ModuleDict({"embed": nn.Embedding(64, 16), "attention": nn.MultiheadAttention(16, 2, batch_first=True)})
    model["head"] = nn.Linear(16, 64)

    def loss(step):
        batch, padding = tokens(), torch.zeros(4, 16, dtype=torch.bool)
        padding[2] = step == ONSET
        x = model["embed"](batch)
        logits = model["head"](model["attention"](x, x, x, key_padding_mask=padding)[0])
        return nn.functional.cross_entropy(logits[~padding], batch[~padding])  # the loss stays finite

    return Job(model, loss)


@nan("A square root of zero in the loss", "backward", None, "in backward, between head and the loss")
def root_of_zero():
    model = mlp()

    def loss(step):
        boxes = model(torch.randn(32, 8))
        targets = boxes.detach() if step == ONSET else torch.randn(32, 1)
        return (boxes - targets).square().sum(dim=1).sqrt().mean()

    return Job(model, loss)


class SafeLog(nn.Module):
    def forward(self, x):
        return torch.where(x > 0, x.log(), 0)


@nan("log(0) in a branch that `where` drops", "backward", "body.0.act", "between body.0.linear and body.1.linear")
def unselected_log():
    model = mlp()
    model.body[0].act = SafeLog()
    return once(ONSET, mlp_job(model), lambda: [p[0].zero_() for p in model.body[0].linear.parameters()])


@nan("A NaN made in backward, deep in GPT-2", "backward", "transformer.h.1.mlp.act", "parameters under transformer")
def deep_in_backward():
    model = gpt2()

    def spoil(module, inputs, output):
        output.register_hook(lambda gradient: gradient * math.nan)

    job = Job(model, lambda step: language_loss(model))
    return once(ONSET, job, lambda: model.transformer.h[1].mlp.act.register_forward_hook(spoil))


@nan("One NaN made in forward, deep in GPT-2", "forward", "transformer.h.1.mlp.act", "at transformer.h.1.mlp.act")
def deep_in_forward():
    model = gpt2(width=128)

    def spoil(module, inputs, output):
        return output.index_put(tuple(torch.tensor([[1], [7], [99]])), torch.tensor(math.nan))

    job = Job(model, lambda step: language_loss(model, length=32))
    return once(ONSET, job, lambda: model.transformer.h[1].mlp.act.register_forward_hook(spoil))


@nan("A NaN in the input", "forward", "stem.linear", "in the model's input")
def bad_input():
    model = mlp()

    def loss(step):
        inputs = torch.randn(32, 8)
        inputs[5, 3] = math.nan if step == ONSET else 0
        return regression(model, inputs)

    return Job(model, loss)


@nan("Every label is ignored", "forward", None, "labels are all ignored")
def all_ignored():
    model = gpt2()
    return Job(model, lambda step: model(batch := tokens(), labels=batch * 0 - 100 if step == ONSET else batch).loss)


@nan("A checkpoint with a NaN weight", "forward", "body.1.linear", "weights were already bad")
def bad_weight():
    model = mlp()
    return once(ONSET, mlp_job(model), lambda: model.body[1].linear.weight[3, 4].fill_(math.nan))


def feed_forward_in_float16(gain):
    from transformers import T5Config, T5EncoderModel

    sizes = {"vocab_size": 64, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}
    model, batch = T5EncoderModel(T5Config(**sizes, dropout_rate=0)), tokens()
    feed_forward = model.encoder.block[0].layer[1].DenseReluDense

    peaks = []
    feed_forward.wo.register_forward_hook(lambda *call: peaks.append(call[2][..., 0].abs().max().item()))

    def loss(step):
        with torch.no_grad():
            feed_forward.wo.weight[0] *= gain(step, peaks)
        with torch.autocast("cpu", torch.float16):
            return (model(batch).last_hidden_state - 1).square().mean()

    return Job(model, loss)


@nan("A float16 activation overflows", "forward", "encoder.block.0.layer.1.DenseReluDense.wo", "overflowed float16")
def float16_overflow():
    return feed_forward_in_float16(lambda step, peaks: 1e5 if step == ONSET else 1)


@fault(
    "A float16 activation nears its limit",
    "saturation",
    "encoder.block.0.layer.1.DenseReluDense.wo",
    "float16 overflows at 65,504",
    step=None,
)
def float16_headroom():
    return feed_forward_in_float16(lambda step, peaks: (20_000 + 500 * step) / peaks[-1] if step else 1)


@fault("The loss scale keeps halving", "loss_scale_collapse", None, "not training", step=ONSET, severity="critical")
def scale_collapse():
    model = mlp()

    def loss(step):
        return regression(model) + (model.head.bias * 0 + (step < ONSET)).sqrt().sum()

    return Job(model, loss, scaler=torch.amp.GradScaler("cpu"))


@fault("Reentrant checkpointing cuts LoRA's gradients", "missing_gradients", "transformer.h", "reentrant")
def lora_cut_off():
    model = with_lora(gpt2())
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.disable_input_require_grads()
    model.transformer.ln_f.requires_grad_(True)
    return Job(model, lambda step: language_loss(model))


@fault("A layer is detached", "missing_gradients", "stem.linear", "no gradient has reached 2 parameters", step=ONSET)
def detached():
    model = mlp()
    return once(ONSET, mlp_job(model), lambda: model.stem.register_forward_hook(lambda *call: call[2].detach()))


@fault("A branch is multiplied by zero", "zero_gradients", "stem.linear", "exactly zero", step=ONSET)
def zeroed():
    model = mlp()
    return once(ONSET, mlp_job(model), lambda: model.stem.register_forward_hook(lambda *call: call[2].round()))


@fault("`zero_grad` is never called", "stale_gradients", None, "`zero_grad`", step=1)
def never_cleared():
    job = mlp_job()
    job.step = lambda number: (job.loss(number).backward(), job.optimizer.step())
    return job


@fault("`zero_grad` on every micro-batch", "stale_gradients", None, "3 of each step's backwards", severity="info")
def always_cleared():
    job = mlp_job()

    def step(number):
        for _ in range(4):
            job.optimizer.zero_grad()
            job.loss(number).backward()
        job.optimizer.step()

    job.step = step
    return job


@fault("`zero_grad` comes between backward and the step", "not_optimized", None, "cleared before each update")
def cleared_too_soon():
    job = mlp_job()
    job.step = lambda number: (job.loss(number).backward(), job.optimizer.zero_grad(), job.optimizer.step())
    return job


@fault("A large embedding is left out of the optimizer", "not_optimized", "embed.weight", "no attached optimizer")
def embedding_left_out():
    model = named(embed=nn.Embedding(30_000, 8), head=nn.Linear(8, 1))
    return Job(model, lambda step: model(tokens() + 99).square().mean(), torch.optim.AdamW(model.head.parameters()))


@fault("The head is left out of the optimizer", "not_optimized", "head", "no attached optimizer has them")
def left_out():
    model = mlp()
    return mlp_job(model, optimizer=torch.optim.AdamW(model[:2].parameters(), 1e-3))


@fault("A layer is replaced after the optimizer is built", "not_optimized", "body.1.linear", "replaced", step=None)
def replaced():
    model = mlp()
    return once(ONSET, mlp_job(model), lambda: setattr(model.body[1], "linear", nn.Linear(32, 32)))


@fault("One group's learning rate is 0", "not_optimized", "body", "learning rate is 0")
def no_rate():
    model = mlp()
    groups = [{"params": part.parameters(), "lr": 0.0 if part is model.body else 1e-3} for part in model]
    return mlp_job(model, optimizer=torch.optim.AdamW(groups))


@fault("bfloat16 rounds every update away", "not_optimized", None, "the updates change nothing", step=None)
def rounded_away():
    model = mlp().bfloat16()
    optimizer = torch.optim.SGD(model.parameters(), 1e-9)
    return Job(model, lambda step: regression(model, torch.randn(32, 8).bfloat16()), optimizer)


@fault("`to_empty`, after `attach`, unties the embeddings", "tensor_conflict", "lm_head.weight", "tie them again")
def untied():
    with torch.device("meta"):
        model = gpt2()
    job = Job(model, lambda step: language_loss(model))

    def materialise():
        model.to_empty(device="cpu").load_state_dict(gpt2().state_dict())
        job.optimizer.param_groups[0]["params"] = list(model.parameters())

    job.after_attach = materialise
    return job


@fault("One layer's gradient explodes", "exploding_gradients", "body.1.linear.weight", "has risen from", step=40)
def exploding_layer():
    model = mlp()
    return once(40, mlp_job(model), lambda: model.body[1].linear.weight.register_hook(lambda gradient: 1e3 * gradient))


@fault("The learning rate jumps", "exploding_gradients", None, "the loss has risen", step=None, severity="critical")
def rate_jumps():
    job = mlp_job()
    return once(30, job, lambda: job.optimizer.param_groups[0].update(lr=3.0))


@fault("A deep sigmoid stack", "vanishing_gradients", "stack", "too small to train with")
def sigmoid_stack():
    layers = [named(linear=nn.Linear(32 if i else 8, 32), act=nn.Sigmoid()) for i in range(20)]
    return mlp_job(named(stack=nn.Sequential(*layers), head=nn.Linear(32, 1)))


@fault("The same, during the rate's warm-up", "vanishing_gradients", "stack", "too small to train with")
def sigmoid_stack_warming_up():
    layers = [named(linear=nn.Linear(32 if i else 8, 32), act=nn.Sigmoid()) for i in range(11)]
    return warmed_up(mlp_job(named(stack=nn.Sequential(*layers), head=nn.Linear(32, 1))), 1000)


@fault("A layer's gradient collapses", "vanishing_gradients", "stem.linear.weight", "too small", step=ONSET)
def collapsed():
    model = mlp()

    def throttle(module, inputs, output):
        return output.detach().lerp(output, 1e-5)

    return once(ONSET, mlp_job(model), lambda: model.stem.register_forward_hook(throttle))


@fault("A tanh layer's weights are far too large", "saturation", "body.0.act", "are pinned")
def pinned_tanh():
    model = mlp(nn.Tanh)
    nn.init.normal_(model.body[0].linear.weight, std=10)
    return mlp_job(model)


@fault("A softmax with no temperature", "saturation", "body.0.act", "rows of the softmax")
def pinned_softmax():
    model = mlp()
    model.body[0].act = nn.Softmax(dim=1)
    nn.init.normal_(model.body[0].linear.weight, std=100)
    return mlp_job(model)


@fault("A ReLU layer dies", "dead_units", "body.0.act", "100% of the units", step=20)
def dead_relu():
    model = mlp(nn.ReLU)
    return once(ONSET, mlp_job(model), lambda: model.body[0].linear.bias.fill_(-10))


@fault("One `nn.ReLU` serves every layer, and the last dies", "dead_units", "stem.act", "100% of the units")
def dead_shared_relu():
    model = mlp(nn.ReLU)
    model.body[0].act = model.body[1].act = model.stem.act
    nn.init.constant_(model.body[1].linear.bias, -10)
    return Job(model, lambda step: regression(model, torch.randn(4, 8)))


@fault("`F.relu` units die, and fire now and then", "zero_gradients", None, "of the last")
def dead_functional_relu():
    model = mlp()
    nn.init.constant_(model.body[1].linear.bias, -10)
    model.body[1].act = nn.Identity()
    return Job(model, lambda step: regression(lambda x: model.head((model[:2](x) + 10 * (step % 9 == 8)).relu())))


@fault("A convolution's channels die", "dead_units", "act", "88% of the units")
def dead_channels():
    model = named(conv=nn.Conv2d(3, 16, 3), act=nn.ReLU(inplace=True), flat=nn.Flatten(), head=nn.Linear(16 * 36, 1))
    nn.init.constant_(model.conv.bias[2:], -20)
    model.to(memory_format=torch.channels_last)
    return Job(model, lambda step: (model(torch.randn(4, 3, 8, 8)) - 1).square().mean())
