"""`gradvitals audit`: the live detectors and audit, on files."""
