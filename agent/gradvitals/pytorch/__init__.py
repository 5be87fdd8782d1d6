"""`attach`, and the capture of a PyTorch loop's gradients behind it."""
