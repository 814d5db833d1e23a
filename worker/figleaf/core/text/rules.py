"""A policy's text rule."""

from dataclasses import dataclass
from typing import Any, Literal, Self

Pattern = Literal["phone", "email", "url", "qr_code"]


@dataclass(frozen=True)
class TextRule:
    """Flags an upload whose caption, text or QR codes match any one of its entries."""

    name: str  # the code of its reason
    keywords: tuple[str, ...] = ()
    domains: tuple[str, ...] = ()  # in lower-case Unicode; each includes its subdomains
    patterns: tuple[Pattern, ...] = ()
    outcome: Literal["review", "block"] = "review"

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        lists: Any = {key: tuple(x) for key, x in fields.items() if isinstance(x, list)}
        return cls(**fields | lists)
