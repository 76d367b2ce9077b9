"""Lets a convolution do the zero padding before it, which saves a copy of its input."""

from aiotf._optimize.draft import Draft, is_channels_last, is_plain_float


def fold_padding(draft: Draft) -> None:
    sizes = draft.shapes if _takes_images_of_one_size(draft) else {}
    for node in draft.find("Conv2D", "DepthwiseConv2dNative"):
        pad = draft.producer(node.input[0])
        if pad.op != "Pad" or not is_plain_float(pad) or not is_channels_last(node):
            continue
        if set(node.attr["dilations"].list.i) != {1}:
            continue
        amounts, weights = draft.value(pad.input[1]), draft.value(node.input[1])
        if node.attr["padding"].s != b"VALID" or amounts is None or weights is None or amounts.shape != (4, 2):
            continue
        shape, strides = sizes.get(pad.input[0]) or (None,) * 4, node.attr["strides"].list.i
        same = [_same_padding(shape[axis], weights.shape[axis - 1], strides[axis]) for axis in (1, 2)]
        # Only the height and width, and by so little that every window still holds some of the input.
        limits = [[1], [weights.shape[0]], [weights.shape[1]], [1]]
        if amounts.tolist() == [[0, 0], *same, [0, 0]]:
            node.input[0], node.attr["padding"].s = pad.input[0], b"SAME"
        # The fused depthwise kernel takes no explicit padding.
        elif node.op == "Conv2D" and amounts.any() and (amounts >= 0).all() and (amounts < limits).all():
            node.input[0], node.attr["padding"].s = pad.input[0], b"EXPLICIT"
            node.attr["explicit_paddings"].list.i[:] = amounts.ravel().tolist()
    draft.prune()


def _takes_images_of_one_size(draft: Draft) -> bool:
    """Otherwise a static size may be only the claim of a `set_shape`, which no run checks."""
    shapes = [draft.shapes.get(feed) for feed in draft.feeds]
    are_fixed = all(shape is not None and None not in shape[1:] for shape in shapes)
    return are_fixed and any(len(shape or ()) > 2 for shape in shapes)


def _same_padding(size: int | None, window: int, stride: int) -> list[int] | None:
    if size is None and stride > 1:
        return None
    total = max(window - ((size or 0) % stride or stride), 0)
    return [total // 2, total - total // 2]
