"""Text from files and from TensorFlow, made fit for a terminal."""

import sys


def one_line(text: str) -> str:
    """Line breaks become spaces, and control characters are spelled out so that the terminal does not obey them."""
    joined = " ".join(line.strip() for line in text.splitlines() if line.strip())
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in joined)


def say(message: str) -> None:
    print(f"aiotf: {one_line(message)}", file=sys.stderr)
