"""The records that agent and collector share, and their codec. No sockets and no clocks."""
