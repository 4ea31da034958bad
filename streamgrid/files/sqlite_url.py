"""The file that a `sqlite:///` URL names. The path follows the third slash, as it is written."""

PREFIX = "sqlite:///"


def path_in(url: object) -> str | None:
    return url.removeprefix(PREFIX) if isinstance(url, str) and url.startswith(PREFIX) else None
