"""A loop with Accelerate and accumulation, which ends by asserting that the run was healthy.

python examples/accelerate_loop.py
accelerate launch --num-processes 2 examples/accelerate_loop.py
"""

import torch
from accelerate import Accelerator

import gradvitals

accelerator = Accelerator(gradient_accumulation_steps=2)
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.GELU(), torch.nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
loader = torch.utils.data.DataLoader(torch.randn(1600, 8), batch_size=16)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

with gradvitals.attach(model, optimizer) as monitor:
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward((model(batch) - batch[:, :1]).square().mean())
            optimizer.step()
            optimizer.zero_grad()
    monitor.assert_healthy()
accelerator.print(f"{monitor.run} was healthy")
accelerator.end_training()
