"""Proves that each row of a batch gets the answer that it would get alone, or finds the op that prevents it.

`proof.py` is the way in. It works out a `Fact` (`facts.py`) about each tensor, from the feeds to the fetches. A rule
for each kind of op says where the rows of its inputs go: `sizes.py` has those for the arithmetic of shapes, and the
other files those for data. An op with no rule casts doubt on what follows it, and never counts as proof.
"""
