"""The records that agent and collector share, and their codec. No sockets and no clocks."""

__version__ = "0.1.0"  # of all four packages
