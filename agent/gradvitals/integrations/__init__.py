"""Thin layers over `attach`, one for each framework. Each imports its framework, and nothing else imports them."""
