"""PyTorch's functions, sorted by what they do to their operands."""

from enum import Enum, auto


class Op(Enum):
    LAYER = auto()  # mixes channels into new units, by a weight
    BATCH_NORM = auto()
    NORMALISE = auto()  # by the statistics of one image
    RESCALE = auto()  # by the size of neighbouring values
    TRANSPOSED = auto()  # a transposed convolution
    ACTIVATION = auto()
    GATE = auto()  # pointwise, to between 0 and 1
    SUM = auto()
    PRODUCT = auto()
    QUOTIENT = auto()
    MATMUL = auto()
    ATTENTION = auto()
    SOFTMAX = auto()
    AVERAGE_POOL = auto()
    MAX_POOL = auto()
    REDUCE = auto()  # sums or averages along named axes
    STATISTIC = auto()  # measures spread
    SAME = auto()  # returns its first operand's values, in eval mode
    PAD = auto()
    LAYOUT = auto()  # moves values, in a way that leaves their order alone when some are cut
    SELECT = auto()  # moves or picks values in any other way
    OTHER = auto()


def _each_d(*names: str) -> str:
    return " ".join(f"{name}{dims}d" for name in names for dims in (1, 2, 3))


_NAMES = {
    Op.LAYER: f"linear {_each_d('conv')}",
    Op.BATCH_NORM: "batch_norm",
    Op.NORMALISE: "layer_norm rms_norm group_norm instance_norm",
    Op.RESCALE: "normalize local_response_norm",
    Op.TRANSPOSED: _each_d("conv_transpose"),
    Op.ACTIVATION: "relu relu6 leaky_relu prelu elu selu celu gelu silu hardswish mish tanh "
    "hardtanh softplus clamp clip clamp_min abs neg pow square",
    Op.GATE: "sigmoid hardsigmoid",
    Op.SUM: "add sub rsub",
    Op.PRODUCT: "mul addcmul",
    Op.QUOTIENT: "div rdiv true_divide",
    Op.MATMUL: "matmul bmm mm einsum",
    Op.ATTENTION: "scaled_dot_product_attention multi_head_attention_forward",
    Op.SOFTMAX: "softmax log_softmax",
    Op.AVERAGE_POOL: f"interpolate {_each_d('avg_pool', 'adaptive_avg_pool')}",
    Op.MAX_POOL: _each_d("max_pool", "adaptive_max_pool"),
    Op.REDUCE: "mean sum",
    Op.STATISTIC: "var std norm linalg_norm linalg_vector_norm sqrt rsqrt",
    Op.SAME: f"contiguous clone to float type_as dropout {_each_d('dropout')}",
    Op.PAD: "pad",
    Op.LAYOUT: "view view_as reshape reshape_as flatten unflatten squeeze unsqueeze permute "
    "transpose swapaxes movedim t T mT expand expand_as cat concat concatenate stack unbind chunk "
    "split getitem",
    Op.SELECT: "max min amax amin maximum minimum where masked_fill flip roll repeat "
    "repeat_interleave tile gather index_select narrow unfold setitem copy detach "
    "pixel_shuffle pixel_unshuffle channel_shuffle",
}
OPS = {name: op for op, names in _NAMES.items() for name in names.split()}
"""By function name without its outer underscores, so that `x.relu_()` is `F.relu(x)`."""
