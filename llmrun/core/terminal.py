"""Sanitizing of untrusted text, which must not send escape sequences to a terminal."""

_CONTROL_CHARACTERS = dict.fromkeys({*range(0x20), *range(0x7F, 0xA0)} - {ord("\n"), ord("\t")})


def strip_control_characters(text: str) -> str:
    """Remove C0 and C1 controls except newline and tab. Stateless, so safe on stream chunks."""
    return text.translate(_CONTROL_CHARACTERS)
