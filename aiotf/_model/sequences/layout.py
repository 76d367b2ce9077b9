"""Where the state of each sequence lies in a batch.

State is padded at the front. A model adds to its state at the end, so the padding stays in one piece, and a
sequence's own state is the rest of its rows. Only that is kept. So a batch is as long as its longest sequence really
is, however many batches that has been in, and every check compares with a run that has no padding at all.
"""

from collections.abc import Hashable, Sequence

import numpy as np

from aiotf._calls.batch_layout import JOINED, PADDED, SHARED, Key, Layout
from aiotf._calls.batching import Batching
from aiotf._model.sequences.cohort import Cohort
from aiotf._model.sequences.endpoint import StepEndpoint
from aiotf._values.dtypes import Array, Shape, numpy_dtype
from aiotf._values.resident import resident_copy

# A sequence's part of a batch's state is a view from this size up, and else a copy, which keeps no other rows alive.
FEWEST_SHARED_BYTES = 1 << 14


class StepLayout(Layout):
    """If no state has a length that varies, the other inputs are grouped and padded as those of `predict` are."""

    def __init__(self, endpoint: StepEndpoint, settings: Batching) -> None:
        super().__init__(*endpoint.plain.layout_arguments(settings))
        self._state_names = {index: name for name, index in endpoint.taken.items()}
        self._defaults = {index: value for index, value in self._defaults.items() if index not in self._state_names}
        # For each output that is state, the input that it continues, if the signature takes that.
        self._continues = {position: endpoint.taken.get(name) for name, position in endpoint.produced.items()}
        shapes = [self.outputs[position][1] for position in self._continues]
        self.has_lengths = any(map(_has_length, shapes + [self._feeds[index].shape for index in self._state_names]))
        # The inputs that are padded at the front. It only shrinks, as the model is found not to ignore their padding.
        self.front_padded = frozenset(self._pad_values if self.has_lengths else ())
        padded_state = [
            index for index in (*self._continues.values(), *self._state_names) if index in self.front_padded
        ]
        self._ruler = padded_state[0] if padded_state else None  # a padded state, and one that grows if there is one
        self._goes_by_shapes = not (self.has_lengths or self._shared or self._defaults)
        self._last_shapes: tuple[list[tuple[int, ...]], tuple[int, Key | None]] = ([], (0, None))

    def classify(self, arrays: Sequence[Array]) -> tuple[int, Key | None]:
        if self._goes_by_shapes:
            last, shapes = self._last_shapes, [array.shape for array in arrays]
            if shapes == last[0]:
                return last[1]
            if all(shapes):  # a scalar is grouped by its value
                last = self._last_shapes = (shapes, self._classify(arrays))
                return last[1]
        rows, key = self._classify(arrays)
        if key is None or not self.has_lengths:
            return rows, key
        padded = self.front_padded
        entries = (self._entry(i, arrays, padded) if key[i][0] == PADDED else key[i] for i in range(len(key)))
        return rows, tuple(entries)

    def _entry(self, index: int, arrays: Sequence[Array], padded: frozenset[int]) -> tuple[int, Hashable]:
        """States of any lengths fit together, and the batcher limits the padding.

        Another input is padded only if it spans the state, as a mask over old and new tokens does, and then by just
        as much. Padding in the new tokens would end up in the middle of the state.
        """
        shape = arrays[index].shape
        if index in padded and index in self._state_names:
            return PADDED, len(shape)
        if index in padded and self._ruler is not None and len(shape) > 1:
            ruler, declared = arrays[self._ruler].shape, self._feeds[self._ruler].shape
            lengths = [ruler[axis] for axis in range(1, len(ruler)) if declared is None or declared[axis] is None]
            if lengths and shape[1] >= lengths[0]:
                return PADDED, (shape[1] - lengths[0], shape[2:])
        return JOINED, shape[1:]

    def stop_padding(self, padded: set[int]) -> None:
        """A batch in which these inputs were padded gave other answers. The state is the last to be blamed."""
        self.front_padded -= (padded - self._state_names.keys()) or self.front_padded

    def row_bytes(self, key: Key, arrays: Sequence[Array]) -> int:
        """State is left out of the limit on bytes: a step saves reading the weights, however long its state is."""
        others = [index for index in range(len(key)) if index not in self._state_names]
        return super().row_bytes(tuple(key[index] for index in others), [arrays[index] for index in others])

    def state_bytes(self, arrays: Sequence[Array]) -> int:
        return sum([arrays[index].nbytes for index in self._state_names])

    def join_steps(self, key: Key, calls: Sequence[Sequence[Array]], size: int, cohort: Cohort | None) -> list[Array]:
        """The inputs of a batch of `size` rows. If the calls have fewer, their rows are repeated."""
        joined = []
        for index, (role, _) in enumerate(key):
            parts, name = [arrays[index] for arrays in calls], self._state_names.get(index)
            whole = None if cohort is None or name is None or role == SHARED else cohort.whole(name, parts)
            if whole is None:
                is_front_padded = role == PADDED and self.has_lengths
                is_large_state = role == JOINED and name is not None and parts[0].nbytes >= FEWEST_SHARED_BYTES
                if is_front_padded or is_large_state:
                    whole = self._join_tensor(index, parts)
                else:
                    whole = self.join_input(index, role, parts)
            if role in (JOINED, PADDED) and len(whole) != size:
                whole = whole[np.arange(size) % sum(map(len, parts))]
            joined.append(whole)
        return joined

    def _join_tensor(self, index: int, parts: Sequence[Array]) -> Array:
        """Straight into a tensor, since the state may be large, and with any padding at the front."""
        dtype = numpy_dtype(self._feeds[index].dtype)
        shape = (sum(map(len, parts)), *map(max, zip(*(part.shape[1:] for part in parts), strict=True)))
        filler = np.asarray(self._pad_values.get(index, 0)).astype(dtype)
        whole, row = resident_copy(np.broadcast_to(filler, shape)), 0
        for part in parts:
            whole[row : row + len(part)][self.after_padding(part, whole)] = part
            row += len(part)
        return whole

    def own_part(self, position: int, alone: Array, row: Sequence[Array], batch: Sequence[Array]) -> tuple[slice, ...]:
        if not self.has_lengths:
            return super().own_part(position, alone, row, batch)
        return self.own_state(position, alone, row, batch)

    def own_state(
        self, position: int, output: Array, own: Sequence[Array], batch: Sequence[Array]
    ) -> tuple[slice, ...]:
        """An output that continues a state is taken to have that state's padding, and any other to have none."""
        index = self._continues.get(position)
        if index is None or output.ndim != batch[index].ndim:
            return ()
        return self.after_padding(own[index], batch[index])

    @staticmethod
    def after_padding(part: Array, whole: Array) -> tuple[slice, ...]:
        """Where `part` lies in its rows of `whole`, or of anything that continues `whole`."""
        sizes = zip(whole.shape[1:], part.shape[1:], strict=True)
        return (slice(None), *(slice(padded - own, None) for padded, own in sizes))

    def keeps_padding(self, index: int | None, rows: Array, own: tuple[slice, ...]) -> bool:
        """Whether the padding next to a sequence's own part of its `rows` still has the pad value."""
        for axis, part in enumerate(own):
            if part.start:
                edge = rows[(slice(None),) * axis + (slice(part.start - 1, part.start),)]
                if index not in self._pad_values or (edge != self._pad_values[index]).any():
                    return False
        return True

    def key_to_check(
        self, key: Key, calls: Sequence[Sequence[Array]], batch: Sequence[Array], results: Sequence[Array]
    ) -> Key:
        """The first batch with each such key is checked, so it must not hold a length that changes at every step.

        It holds what could make padding go wrong later in a sequence:

        - The amount of padding, in powers of two, since a little may change too little to see.
        - The padded length, in powers of two, since a model may rescale its positions once its cache passes a length.
        - How much each state grew, since a model with a sliding window stops growing, and then drops the padding.
        """
        growth = {
            index: tuple(np.subtract(results[position].shape, batch[index].shape).tolist())
            for position, index in self._continues.items()
            if index is not None and results[position].ndim == batch[index].ndim
        }
        entries = list(key)
        for index, (role, _) in enumerate(key):
            if role == PADDED:
                shortest = map(min, zip(*(arrays[index].shape[1:] for arrays in calls), strict=True))
                padding = [
                    (most - least).bit_length() for most, least in zip(batch[index].shape[1:], shortest, strict=True)
                ]
                lengths = tuple(size.bit_length() for size in batch[index].shape[1:])
                entries[index] = (role, (*padding, (lengths, growth.get(index)) if any(padding) else None))
            elif role == JOINED:
                entries[index] = (role, tuple(size.bit_length() for size in batch[index].shape[1:]))
        return tuple(entries)


def _has_length(shape: Shape) -> bool:
    return shape is None or None in shape[1:]
