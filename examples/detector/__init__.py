"""A small sparse car detector. `python -m examples.detector` trains, evaluates and serves it."""
