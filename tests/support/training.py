"""A small real model, and the float64 truth about its gradients."""

import math

import torch


def make_model(seed=0, width=16):
    torch.manual_seed(seed)
    layers = [torch.nn.Linear(8, width), torch.nn.Tanh(), torch.nn.Linear(width, width), torch.nn.Tanh()]
    return torch.nn.Sequential(*layers, torch.nn.Linear(width, 1))


def loss_of(model):
    inputs = torch.randn(32, 8)
    return (model(inputs) - 3 * inputs[:, :1]).square().mean()


def true_norm(model, scale=1.0):
    grads = [p.grad.to_dense() for p in model.parameters() if p.grad is not None]
    return math.sqrt(sum(g.abs().double().square().sum().item() for g in grads)) / scale


def weight_bytes(model):
    return b"".join(p.detach().clone().view(torch.uint8).numpy().tobytes() for p in model.parameters())


def train(model, optimizer, steps, after_backward=lambda step: None, micro_batches=lambda step: 1):
    norms = []
    for step in range(steps):
        optimizer.zero_grad()
        for _ in range(micro_batches(step)):
            loss_of(model).backward()
        norms.append(true_norm(model))
        after_backward(step)
        optimizer.step()
    return norms


def scale_data(model, factor):
    for parameter in model.parameters():
        parameter.grad.data.mul_(factor)
