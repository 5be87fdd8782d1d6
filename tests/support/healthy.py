"""Healthy training of many kinds, on which nothing may be raised."""

import inspect
import textwrap

import torch
from torch import nn

from jobs import Job, gpt2, language_loss, mlp, named, regression, tokens, trainable, warmed_up, with_lora

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


def language_job(model):
    return warmed_up(Job(model, lambda step: language_loss(model)), 50)


def gpt():
    return language_job(gpt2())


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    return language_job(LlamaForCausalLM(LlamaConfig(**SIZES, use_cache=False)))


def bert():
    from transformers import BertConfig, BertForSequenceClassification

    model = BertForSequenceClassification(BertConfig(**SIZES))
    return Job(model, lambda step: model(batch := tokens(8), labels=batch[:, 0] % 2).loss)


def resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic", "num_labels": 3}
    model = ResNetForImageClassification(ResNetConfig(**sizes))

    def loss(step):
        images = torch.randn(8, 3, 16, 16) + torch.randn(8, 3, 1, 1)
        return model(images, labels=images.mean(dim=(2, 3)).argmax(dim=1)).loss

    return Job(model, loss, torch.optim.SGD(model.parameters(), 0.05, momentum=0.9))


def layer_scale():
    """Its branches begin at a scale of 1e-6, and their gradients with them."""
    from transformers import ConvNextConfig, ConvNextForImageClassification

    model = ConvNextForImageClassification(ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]))

    def loss(step):
        images = torch.randn(8, 3, 16, 16)
        return model(images, labels=(images.mean(dim=(1, 2, 3)) > 0).long()).loss

    return warmed_up(Job(model, loss), 5000)


def lstm():
    model = nn.ModuleDict({"embed": nn.Embedding(64, 16), "lstm": nn.LSTM(16, 32, 2), "head": nn.Linear(32, 64)})

    def loss(step):
        batch = tokens().T
        logits = model["head"](model["lstm"](model["embed"](batch[:-1]))[0])
        return nn.functional.cross_entropy(logits.flatten(0, 1), batch[1:].flatten())

    return Job(model, loss, torch.optim.Adam(model.parameters(), 1e-2))


def lora():
    model = with_lora(gpt2())
    return warmed_up(Job(model, lambda step: language_loss(model), torch.optim.AdamW(trainable(model), 1e-5)), 1000)


def experts():
    """One token in each step, so that most experts rest, and some for the whole run."""
    model = nn.ModuleDict({"router": nn.Linear(8, 24), "experts": nn.ModuleList(mlp(nn.ReLU, 16) for _ in range(24))})
    nn.init.constant_(model["router"].bias[:2], -10)

    def loss(step):
        inputs = torch.randn(1, 8)
        weights, chosen = model["router"](inputs).softmax(dim=1)[0].topk(2)
        routed = zip(weights, chosen.tolist(), strict=True)
        return regression(lambda x: sum(weight * model["experts"][i](x) for weight, i in routed), inputs)

    return Job(model, loss)


def gan():
    maker, judge = mlp(nn.ReLU), named(up=nn.Linear(1, 32), act=nn.LeakyReLU(), down=nn.Linear(32, 1), out=nn.Sigmoid())
    optimizers = [torch.optim.Adam(part.parameters(), 1e-3, betas=(0.5, 0.999)) for part in (judge, maker)]

    def step(number):
        fake = maker(torch.randn(32, 8))
        optimizers[0].zero_grad()
        (-judge(3 + torch.randn(32, 1)).log().mean()).backward()
        (-(1 - judge(fake.detach())).log().mean()).backward()
        optimizers[0].step()
        optimizers[1].zero_grad()
        (-judge(fake).log().mean()).backward()
        optimizers[1].step()

    return Job(nn.ModuleDict({"maker": maker, "judge": judge}), optimizer=optimizers, step=step)


def half_attached_gan():
    job = gan()
    job.optimizer = job.optimizer[1]
    return job


def float16_with_a_scaler():
    model = gpt2(layers=2)
    loss = torch.autocast("cpu", torch.float16)(lambda step: language_loss(model))
    return Job(model, loss, scaler=torch.amp.GradScaler("cpu", init_scale=2.0**24, growth_interval=20))


def memorised():
    """The loss falls to nothing, the gradients with it, and the last sigmoid is pinned."""
    model, inputs = nn.Sequential(mlp(), nn.Sigmoid()), torch.randn(8, 8)
    labels, optimizer = (inputs[:, :1] > 0).float(), torch.optim.Rprop(model.parameters(), step_sizes=(1e-6, 0.003))
    return Job(model, lambda step: nn.functional.binary_cross_entropy(model(inputs), labels), optimizer)


def solved():
    model, inputs = nn.Linear(8, 1), torch.randn(64, 8)
    return Job(
        model, lambda step: (model(inputs) - inputs[:, :1]).square().mean(), torch.optim.SGD(model.parameters(), 0.2)
    )


def two_heads():
    model = nn.ModuleDict({"classes": named(linear=nn.Linear(8, 8), out=nn.Sigmoid()), "size": nn.Linear(8, 1)})

    def loss(step):
        labels = torch.eye(8)[torch.randint(8, (32,))]
        return (
            nn.functional.binary_cross_entropy(model["classes"](labels), labels) + model["size"](labels).square().mean()
        )

    return Job(model, loss, torch.optim.Adam(model.parameters(), 0.1, betas=(0.9, 0.9)))


def masked_logits():
    model = mlp()
    model.head = named(linear=nn.Linear(32, 4), mask=nn.Threshold(-1e9, 0))
    model.head.mask.register_forward_hook(lambda *call: call[2].masked_fill(torch.arange(4) == 3, -torch.inf))
    return Job(model, lambda step: nn.functional.cross_entropy(model(x := torch.randn(32, 8)), x[:, :3].argmax(dim=1)))


def fine_tune(name):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    text = torch.tensor([AutoTokenizer.from_pretrained(name)(inspect.getsource(textwrap)[:3000]).input_ids])

    def loss(step):
        start = int(torch.randint(text.shape[1] - 32, ()))
        return model(batch := text[:, start : start + 32], labels=batch).loss

    return warmed_up(Job(model, loss, torch.optim.AdamW(model.parameters(), 5e-5, fused=True)), 10)


HEALTHY = [
    *(gpt, llama, bert, resnet, layer_scale, lstm, lora, experts),
    *(gan, half_attached_gan, float16_with_a_scaler, memorised, solved, two_heads, masked_logits),
]
PRETRAINED = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
