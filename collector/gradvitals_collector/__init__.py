"""Receives, merges, audits and exports what agents publish; also the `gradvitals` command."""
