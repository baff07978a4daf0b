"""Coverage-guided fuzzing of the decoder, for runs longer than a test's. It needs atheris.

    python -m tests.fuzz.guided CORPUS -max_total_time=600

An input's first byte picks the format and the route, and the rest is the body.
"""

import sys
from contextlib import suppress
from itertools import product
from pathlib import Path
from random import Random

import atheris

with atheris.instrument_imports(include=["pointserve"]):
    from tests.fuzz.decoder import (
        FORMATS,
        ROUTES,
        check_body,
        encode_message,
        iter_valid_messages,
        parse_message,
    )
    from tests.fuzz.mutations import mutate_message

TARGETS = list(product(FORMATS, ROUTES))


def check_input(data):
    if data:
        check_body(*TARGETS[data[0] % len(TARGETS)], data[1:])


def mutate_input(data, max_size, seed):
    """Prefer mutating a value, since the parser rejects most byte mutations."""
    random = Random(seed)
    if data and random.random() < 0.6:
        format_name, _ = TARGETS[data[0] % len(TARGETS)]
        with suppress(ValueError, TypeError, RecursionError, OverflowError):
            message = parse_message(format_name, data[1:])
            mutate_message(format_name, message, random)
            return (data[:1] + encode_message(format_name, message))[:max_size]
    return atheris.Mutate(data, max_size)


if __name__ == "__main__":
    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    for i, (format_name, route, message) in enumerate(iter_valid_messages()):
        seed = bytes([TARGETS.index((format_name, route))]) + encode_message(format_name, message)
        (corpus / f"valid-{i}").write_bytes(seed)
    atheris.Setup(sys.argv, check_input, custom_mutator=mutate_input)
    atheris.Fuzz()
