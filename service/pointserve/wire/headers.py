"""Parsing the header values that the server and the client share."""

from pointserve.core.errors import InputError


def parse_api_key(text: str) -> str:
    key = text.strip()  # A key that is read from a file often ends in a newline.
    if not (key and key.isascii() and key.isprintable()):
        raise InputError("the key must be one or more printable ASCII characters", field="api_key")
    return key


def parse_media_type(content_type: str) -> str:
    """Return a Content-Type in lower case, without parameters such as `charset`."""
    return content_type.partition(";")[0].strip().lower()
