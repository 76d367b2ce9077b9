"""Converts between arrays and the formats of other programs. Each conversion stands here once, for any thread."""
