"""`If-Match` and `If-None-Match`, as RFC 9110 has them. The quotes around a tag are optional."""

from typing import NamedTuple

from service.errors import HttpError, show


class Conditions(NamedTuple):
    if_match: str | None = None
    if_none_match: str | None = None

    def check(self, name: str, etag: str | None) -> None:
        """Before a change. `etag` is None where no tensor has the name."""
        self.check_match(name, etag)
        if self.is_unmodified(etag):
            message = f"{name} is already stored, with the etag {etag}, which If-None-Match forbids"
            raise HttpError("etag.mismatch", message, "If-None-Match")

    def check_match(self, name: str, etag: str | None) -> None:
        if self.if_match is not None and not _lists(self.if_match, etag):
            state = f"has the etag {etag}" if etag else "is not stored"
            message = f"If-Match is {show(self.if_match)}, but {name} {state}"
            raise HttpError("etag.mismatch", message, "If-Match")

    def is_unmodified(self, etag: str | None) -> bool:
        return self.if_none_match is not None and _lists(self.if_none_match.replace("W/", ""), etag)


def _lists(header: str, etag: str | None) -> bool:
    tags = [tag.strip() for tag in header.split(",")]
    return etag is not None and any(tag in ("*", etag, f'"{etag}"') for tag in tags)
