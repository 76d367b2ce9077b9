"""The sequences that took their last step in one batch, and share the tensors of its state."""

import operator
from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from aiotf._core.job import JobSet
from aiotf._core.lock import LOCK
from aiotf._core.threads import chore
from aiotf._values.dtypes import Array
from aiotf._values.resident import resident_copy

Arrays: TypeAlias = dict[str, Array]


class Member(Protocol):
    """What a cohort needs of a sequence."""

    closing: bool
    kept: Arrays
    cohort: "Cohort | None"

    @property
    def turns(self) -> Collection[object]: ...


class Joined(NamedTuple):
    """One input's state for all of a cohort."""

    shares: Sequence[Array]  # each member's state, in the order of the rows: a view of the tensor, without padding
    whole: Array | None  # the tensor, or None if the model has written to its padding


class Cohort:
    """If the same sequences step together again, they feed the same tensors, and nothing is copied.

    A view keeps its whole tensor alive. So once half the members have left, each that is idle gets a copy of its own
    rows, and an idle sequence never holds on to the rows of more than one other.
    """

    def __init__(self, members: Sequence[Member], joined: dict[str, Joined], version: JobSet) -> None:
        self.places = {member: place for place, member in enumerate(members)}
        self.joined = joined
        self._remaining = set(members)
        self._version = version

    def whole(self, name: str, parts: Sequence[Array]) -> Array | None:
        """The tensor that already is these parts, joined and padded, if there is one."""
        shares, whole = self.joined.get(name, ((), None))
        return whole if len(parts) == len(shares) and all(map(operator.is_, parts, shares)) else None

    def without_shares(self, member: Member, kept: Arrays) -> Arrays:
        """`kept`, with a copy in place of each view of this cohort's tensors. Not under LOCK."""
        place = self.places[member]
        shared = [name for name, joined in self.joined.items() if kept.get(name) is joined.shares[place]]
        return {**kept, **{name: resident_copy(kept[name]) for name in shared}}

    def leave(self, member: Member) -> None:
        """Under LOCK."""
        self._remaining.discard(member)
        self.release_idle_members()

    def release_idle_members(self) -> None:
        """Under LOCK. A member with a step under way is about to leave anyway, or else calls this again."""
        if 2 * len(self._remaining) > len(self.places):
            return
        if idle := [member for member in self._remaining if not (member.turns or member.closing)]:
            self._remaining.difference_update(idle)
            # An open sequence keeps its version open, so the version can still be made to wait for the chore.
            chore(self._copy_out, idle, owner=self._version)

    def _copy_out(self, members: list[Member]) -> None:
        """A member may step or close during its copy.

        1. Its state is read under LOCK, and copied without it. The views that are being read keep their tensors alive.
        2. A step that begins meanwhile reads the old views, which have the same values.
        3. A step that ends meanwhile, or a close, replaces `kept`. The copy is then out of date, and is dropped.
        """
        for member in members:
            with LOCK:
                kept, is_member = member.kept, member.cohort is self
            if is_member:
                own = self.without_shares(member, kept)
                with LOCK:
                    if member.kept is kept:
                        member.kept, member.cohort = own, None
