"""Limits that both sides enforce, each set above real use."""

MAX_NAME_BYTES = 512  # of a run's or a parameter's name, in UTF-8
MAX_PARAMETERS = 100_000
MAX_MODULES = 50_000  # whose outputs are watched
MAX_RANKS = 65_536
MAX_STEP = 2**53  # Prometheus and JSON hold no larger integer exactly
MAX_FRAME_BYTES = 128 * 2**20  # holds the largest layout that the other limits allow
MAX_FRAME_VALUES = 4_000_000  # likewise. A byte of msgpack can become a list of 56
CHUNK_BYTES = 2**20
MAX_TERM_BYTES = 4 * 2**20  # of the gradients in a step that the collector must add up
MAX_REDUCTIONS = 256  # in a step, whose own norms travel one by one
