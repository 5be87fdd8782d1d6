"""Real models of unlike shapes, each with a loss on one small batch. None of them was used to tune the kernels."""

from collections.abc import Callable

import peft
import torch
import transformers
from torch import nn

Workload = tuple[nn.Module, Callable[[], torch.Tensor]]


def tiny() -> Workload:
    model = nn.Sequential(nn.Linear(30, 50), nn.GELU(), nn.LayerNorm(50), nn.Linear(50, 3))
    return model, lambda: model(torch.randn(16, 30)).square().mean()


def resnet() -> Workload:
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    return model, lambda: model(torch.randn(2, 3, 128, 128), labels=torch.tensor([1, 2])).loss


def lora() -> Workload:
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9}
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=4096, use_cache=False, **sizes))
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False))
    return model, lambda: model(input_ids=(tokens := torch.randint(4096, (1, 16))), labels=tokens).loss


class Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(64, 64) for _ in range(5000))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.stack([expert(inputs) for expert in self.experts])


def experts() -> Workload:
    model = Experts()
    return model, lambda: model(torch.randn(2, 64)).square().mean()


def embedding() -> Workload:
    model = nn.Sequential(nn.Embedding(250_000, 512), nn.Linear(512, 1))
    return model, lambda: model(torch.randint(250_000, (4096,))).square().mean()


WORKLOADS = {
    "2K MLP": tiny,
    "ResNet-50": resnet,
    "LoRA, 420 tensors": lora,
    "10,000 expert tensors": experts,
    "128M embedding": embedding,
}
