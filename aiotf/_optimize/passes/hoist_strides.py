"""Stops computing the pixels that a strided 1x1 convolution would skip.

Where a ResNet halves its image, three quarters of the block before go unread. This moves the stride up into it.
"""

from typing import Any

from aiotf._optimize.draft import FLOAT, Draft, is_channels_last, is_plain_float

_PIXELWISE = frozenset({"BiasAdd", "AddV2", "Relu", "Relu6"})
_NO_STRIDE = [1, 1, 1, 1]


def hoist_strides(draft: Draft) -> None:
    uses = draft.uses()
    for node in draft.find(*_PIXELWISE):
        readers = uses[node.name]
        if not all(_window(draft, reader) == (1, 1) for reader in readers):
            continue
        strides = list(readers[0].attr["strides"].list.i)
        if strides == _NO_STRIDE or any(reader.attr["strides"].list.i != strides for reader in readers):
            continue
        if _can_take_stride(draft, node):
            _take_stride(draft, node, strides, uses)
            for reader in readers:
                reader.attr["strides"].list.i[:] = _NO_STRIDE
    draft.prune()


def _window(draft: Draft, node: Any) -> tuple[int, ...] | None:
    """The height and width of the filter, for a convolution of the usual kind."""
    if node.op != "Conv2D" or not is_plain_float(node) or not is_channels_last(node):
        return None
    weights = draft.value(node.input[1])
    if weights is None or node.attr["padding"].s == b"EXPLICIT" or set(node.attr["dilations"].list.i) != {1}:
        return None
    return tuple(weights.shape[:2])


def _can_take_stride(draft: Draft, node: Any) -> bool:
    if node.op == "Conv2D":
        return _window(draft, node) is not None and node.attr["strides"].list.i == _NO_STRIDE
    if node.op not in _PIXELWISE or not is_plain_float(node) or not is_channels_last(node):
        return False
    # An operand that is broadcast has one pixel along that axis, and a stride leaves it so.
    return all(len(draft.shapes.get(operand) or ()) == 4 for operand in _images(node))


def _images(node: Any) -> list[str]:
    return list(node.input if node.op == "AddV2" else node.input[:1])


def _take_stride(draft: Draft, node: Any, strides: list[int], uses: dict[str, list[Any]]) -> None:
    """Make `node` give only the pixels that the stride picks."""
    window = _window(draft, node)
    draft.shapes[node.name] = _strided(draft.shapes.get(node.name), strides)
    if window is not None and (window != (1, 1) or not _can_pass_on(draft, node.input[0], uses)):
        node.attr["strides"].list.i[:] = strides
        if node.attr["padding"].s == b"SAME" and window != (1, 1):  # with a stride, SAME would pad otherwise
            amounts = [amount for size in window for amount in ((size - 1) // 2, size // 2)]
            node.attr["padding"].s = b"EXPLICIT"
            node.attr["explicit_paddings"].list.i[:] = [0, 0, *amounts, 0, 0]
        return
    for position, image in enumerate(_images(node)):
        if _can_pass_on(draft, image, uses):
            _take_stride(draft, draft.producer(image), strides, uses)
        else:
            sizes = {"ksize": {"list": {"i": _NO_STRIDE}}, "strides": {"list": {"i": strides}}}
            picked = draft.add_beside(node, "AvgPool", [image], T=FLOAT, padding={"s": b"VALID"}, **sizes)
            node.input[position], draft.shapes[picked] = picked, _strided(draft.shapes.get(image), strides)


def _can_pass_on(draft: Draft, image: str, uses: dict[str, list[Any]]) -> bool:
    producer = draft.producer(image)
    return len(uses[producer.name]) == 1 and _can_take_stride(draft, producer)


def _strided(shape: Any, strides: list[int]) -> Any:
    return shape and tuple(size and -(-size // stride) for size, stride in zip(shape, strides, strict=True))
