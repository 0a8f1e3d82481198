"""How foreign text and figures are written for a terminal."""

# A terminal obeys control characters, so each is shown instead: as its Unicode picture, where it has one.
_PICTURES = (
    {code: 0x2400 + code for code in range(0x20) if chr(code) not in "\t\n"}
    | {0x7F: 0x2421, ord("\r"): None}
    | dict.fromkeys([*range(0x80, 0xA0), *range(0xD800, 0xE000)], 0xFFFD)
)


def printable(text: str) -> str:
    """`text` with nothing left in it that a terminal would take as a command."""
    return text.translate(_PICTURES)


def duration(seconds: float) -> str:
    """'40 s', '12 min', '3 h', '5 days'."""
    for unit, scale in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * scale:
            return f"{seconds / scale:.0f} {unit}"
    return f"{seconds:.0f} s"
