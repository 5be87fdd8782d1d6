"""A script that knows nothing of gradvitals, and has a NaN in its data at step 25.

python -m gradvitals.run examples/unedited.py
"""

import torch

model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.GELU(), torch.nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
data = torch.randn(30, 16, 8)
data[25, 0, 3] = torch.nan

for batch in data:
    optimizer.zero_grad()
    loss = (model(batch) - batch[:, :1]).square().mean()
    loss.backward()
    optimizer.step()
print(f"last loss: {loss.item()}")
