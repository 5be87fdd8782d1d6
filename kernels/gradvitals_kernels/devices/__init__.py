"""Reads torch tensors on an accelerator, and never waits for it. These modules import torch."""
