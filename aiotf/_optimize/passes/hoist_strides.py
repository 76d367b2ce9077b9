"""Stops computing the pixels that a strided 1x1 convolution would skip.

Where a ResNet halves its image, three quarters of the block before go unread. This moves the stride up into it.
"""

from aiotf._optimize.draft import Draft
from aiotf._optimize.nodes import Node, Value
from aiotf._optimize.rules import attempt, given, require, rule
from aiotf._util.toposort import needs_first

_PIXELWISE = frozenset({"BiasAdd", "AddV2", "Relu", "Relu6"})
_FOLLOWED = _PIXELWISE | {"Conv2D"}
_NO_STRIDE = [1, 1, 1, 1]


@rule(*_PIXELWISE)
def hoist_strides(draft: Draft, node: Node) -> None:
    readers = list(node.output.users)
    strides = next((x.attr("strides") for x in readers if x.op == "Conv2D" and x.attr("strides") != _NO_STRIDE), None)
    if strides is None:
        return
    require(all(_window(reader) == (1, 1) for reader in readers), "a reader needs every pixel")
    require(all(reader.attr("strides") == strides for reader in readers), "its readers have different strides")
    _require_takes_stride(node)
    picked = _strided(draft, node, strides)
    for reader in readers:
        draft.replace(reader.output, draft.like(reader, picked, reader.inputs[1], strides=_NO_STRIDE))


def _window(node: Node) -> tuple[int, ...]:
    """The height and width of a convolution's filter."""
    require(node.op == "Conv2D" and node.is_plain_float, "a reader or a step before it is no plain convolution")
    require(node.is_channels_last, "a convolution has its channels first")
    require(node.attr("padding") != "EXPLICIT", "a convolution has explicit padding")
    require(set(node.attr("dilations")) == {1}, "a convolution is dilated")
    return tuple(given(node.inputs[1].constant, "a convolution's weights are not constant").shape[:2])


def _require_takes_stride(node: Node) -> None:
    if node.op not in _PIXELWISE or not node.is_plain_float:
        _window(node)
        require(node.attr("strides") == _NO_STRIDE, "a convolution has a stride already")
        return
    require(all(image.rank == 4 for image in _images(node)), "an operand is not an image")
    require(node.is_channels_last, "its channels come first")
    # After a stride of 2, maps of 7 and of 8 pixels could be added. One pixel is broadcast with a stride as without.
    require(len(set(map(_extent, _images(node))) - {(1, 1)}) <= 1, "its operands are not proven to be of one size")


def _extent(image: Value) -> object:
    """Equal for two images only if they have the same height and width in every run."""
    extents: dict[Value, object] = {}
    for node in needs_first([image.producer], lambda node: node.needs() if node.op in _FOLLOWED else ()):
        before = [extents[x] for x in _images(node) if x in extents]
        for value in node.outputs:
            if None not in (sizes := (value.size(1), value.size(2))):
                extents[value] = sizes
            elif node.op == "Conv2D" and node.is_channels_last and _keeps_every_pixel(node):
                strides = node.attr("strides")
                extents[value] = before[0] if strides == _NO_STRIDE else (before[0], *strides)
            else:
                extents[value] = before[0] if node.op in _PIXELWISE and len(set(before)) == 1 else value
    return extents[image]


def _keeps_every_pixel(convolution: Node) -> bool:
    window, padding = (convolution.inputs[1].size(0), convolution.inputs[1].size(1)), convolution.attr("padding")
    return bool(padding == "SAME" or (padding == "VALID" and window == (1, 1)))


def _images(node: Node) -> list[Value]:
    return node.inputs if node.op == "AddV2" else node.inputs[:1]


def _strided(draft: Draft, node: Node, strides: list[int]) -> Value:
    """Only those pixels of the node's output that the stride picks."""
    images = _images(node)
    if node.op != "Conv2D" or (_window(node) == (1, 1) and _can_pass_on(images[0])):
        picked = [
            _strided(draft, image.producer, strides)
            if _can_pass_on(image)
            else draft.add("AvgPool", image, ksize=_NO_STRIDE, strides=strides, padding="VALID")
            for image in images
        ]
        return draft.like(node, *picked, *node.inputs[len(images) :])
    if node.attr("padding") == "VALID" or _window(node) == (1, 1):
        return draft.like(node, *node.inputs, strides=strides)
    # With a stride, SAME would pad otherwise.
    amounts = [amount for size in _window(node) for amount in ((size - 1) // 2, size // 2)]
    return draft.like(node, *node.inputs, strides=strides, padding="EXPLICIT", explicit_paddings=[0, 0, *amounts, 0, 0])


def _can_pass_on(image: Value) -> bool:
    with attempt("hoist_strides", image.producer):
        require(image.sole_user, "another node needs all of its pixels")
        _require_takes_stride(image.producer)
        return True
    return False
