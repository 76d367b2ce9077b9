"""The optimizing passes, in their order."""

from aiotf._optimize.passes.check_claims import check_claims
from aiotf._optimize.passes.delay_reshapes import delay_reshapes
from aiotf._optimize.passes.dense_layers import dense_layers_as_matmuls
from aiotf._optimize.passes.fold_constants import fold_constants
from aiotf._optimize.passes.fold_padding import fold_padding
from aiotf._optimize.passes.fold_scales import fold_scales
from aiotf._optimize.passes.grouped_convolutions import groups_as_depthwise, keep_groups_unfused
from aiotf._optimize.passes.hoist_pools import hoist_pools
from aiotf._optimize.passes.hoist_strides import hoist_strides
from aiotf._optimize.passes.inline import inline_calls
from aiotf._optimize.passes.layer_norms import shorten_layer_norms
from aiotf._optimize.passes.merge_siblings import merge_siblings
from aiotf._optimize.passes.push_scales import push_scales
from aiotf._optimize.passes.recurrences import shorten_recurrences
from aiotf._optimize.passes.simplify import simplify
from aiotf._optimize.passes.transposed_convolutions import delay_depth_to_space, transposed_as_convolutions
from aiotf._optimize.passes.widen_constants import widen_constants
from aiotf._optimize.rules import Pass

# These show which signatures compute the same. The rest run once for all such twins.
FLATTENING: list[Pass] = [inline_calls, simplify]
# These take reads of variables out of functions, where the freezing would not find them.
BEFORE_FREEZING: list[Pass] = [shorten_recurrences]
# These follow the freezing, and make only ops that every TensorFlow has. The choice of kernels comes after them.
FOLDING: list[Pass] = [
    simplify,
    fold_constants,
    check_claims,
    shorten_layer_norms,
    dense_layers_as_matmuls,
    groups_as_depthwise,
    transposed_as_convolutions,
    delay_depth_to_space,
    delay_reshapes,
    fold_scales,
    hoist_pools,
    push_scales,
    widen_constants,
    fold_padding,
    hoist_strides,
    merge_siblings,
    keep_groups_unfused,
]
