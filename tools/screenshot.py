"""Trains a small GPT-2 into a real blow-up, and photographs its page: `python tools/screenshot.py docs/page.png`."""

import socket
import sys

import torch
from playwright.sync_api import sync_playwright
from transformers import GPT2Config, GPT2LMHeadModel

import gradvitals
from browser import launch

socket.gethostname = lambda: "node-12"
torch.manual_seed(0)
sizes = {"n_embd": 48, "n_layer": 6, "n_head": 2, "n_positions": 32, "vocab_size": 64}
model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False))
optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
with gradvitals.attach(model, optimizer, "tiny-gpt2") as monitor, sync_playwright() as playwright:
    for step in range(420):
        optimizer.param_groups[0]["lr"] = 0.05 if 300 <= step < 303 else 2e-3  # a bug in the schedule
        batch = (torch.randint(64, (8, 1)) + torch.randint(1, 4, (8, 1)) * torch.arange(16)) % 64
        optimizer.zero_grad()
        model(input_ids=batch, labels=batch).loss.backward()
        monitor.note(batch=f"shard-{step // 50}/{step % 50}")
        optimizer.step()
    monitor.audit()
    page = launch(playwright).new_page(viewport={"width": 1240, "height": 800})
    page.goto(f"{monitor.url}/?run={monitor.run}")
    page.wait_for_selector(".evidence table")
    page.screenshot(path=sys.argv[1], full_page=True)
