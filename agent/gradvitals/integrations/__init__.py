"""Thin layers over `attach` for training frameworks."""
