"""Thin layers over `attach`, one for each framework. Importing this package imports none of the frameworks."""
