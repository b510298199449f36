"""The supported vision towers, by llama.cpp's projector type. Each is declared by its differences from a relative."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, IntEnum, auto

from puna.graph.image_inputs import ImageAttention
from puna.graph.vision import StageInput
from puna.models.vision import tensor_names

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


class Resample(IntEnum):
    """Pillow's filters, which transformers also identifies by these numbers."""

    NEAREST = 0
    LANCZOS = 1
    BILINEAR = 2
    BICUBIC = 3
    BOX = 4
    HAMMING = 5


class ResizeMode(Enum):
    TILES = auto()  # a grid of square tiles, then the whole image as one tile
    SQUARE = auto()
    CENTER_CROP = auto()
    PIXEL_RANGE = auto()  # keeps the size if the area is within a range (`smart_resize`)
    TOKEN_BUDGET = auto()  # scales up or down to a token count
    LONGEST_EDGE = auto()  # scales down only; each row of tokens ends with a separator


class PositionTable(Enum):
    NONE = auto()
    GRID = auto()  # one row per patch of a fixed grid
    INTERPOLATED = auto()  # a square grid, resized bilinearly to the image's
    PER_AXIS = auto()  # the sum of a column's row and a row's row


class VisionRope(Enum):
    """How the two axes divide a head's RoPE pairs."""

    NONE = auto()
    NEOX = auto()  # the row rotates the first half of the pairs, and the column the second, at the same frequencies
    NEOX_PER_AXIS = auto()  # each half of the head is a NeoX RoPE: the column's, then the row's
    ALTERNATING = auto()  # adjacent pairs; the row takes the even frequencies, and the column the odd ones


@dataclass(frozen=True)
class ImageTokens:
    """`placeholder` is what a chat template writes for an image. It expands to prefix, image tokens and suffix."""

    placeholder: str
    image_token: str
    prefix: str = ""
    suffix: str = ""


@dataclass(frozen=True, kw_only=True)
class Tower:
    projector_type: str
    hf_names: Mapping[str, str] = field(hash=False)
    tokens: ImageTokens
    # The defaults of the published preprocessor, for an mmproj file that does not state them.
    resize_mode: ResizeMode
    resample: Resample = Resample.BICUBIC
    image_mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    image_std: tuple[float, ...] = (0.5, 0.5, 0.5)
    pixel_range: tuple[int, int] = (1, 1)
    centers_pixels: bool = False  # the model maps normalized pixels from [0, 1] to [-1, 1]
    # The embedding.
    frame_count: int = 1  # a still image is repeated to fill a temporal patch
    has_patch_bias: bool = True
    has_class_token: bool = False
    position_table: PositionTable = PositionTable.GRID
    has_pre_norm: bool = False
    has_encoder: bool = True  # without one, a patch covers a whole image token, and three norms replace the layers
    # The layers.
    use_layer_norm: bool = True
    has_biases: bool = True
    epsilon: float = 1e-6
    activation: str = "gelu_pytorch_tanh"
    is_gated: bool = False
    rope: VisionRope = VisionRope.NONE
    rope_base: float = 1e4
    has_windows: bool = False
    has_sandwich_norms: bool = False  # and a norm of each query, key and value, in place of the attention scale
    # The projector.
    has_post_norm: bool = True
    merge: StageInput = StageInput.CONCATENATED
    merge_size: int = 1  # patches per side of one image token
    projector: tuple[str, ...] = ("mm.0", "mm.2")  # one matrix, or two with an activation between them
    # The text model.
    uses_mrope: bool = False
    is_mrope_interleaved: bool = False
    text_attention: ImageAttention = ImageAttention.CAUSAL


IDEFICS3 = Tower(
    projector_type="idefics3",
    hf_names=tensor_names.IDEFICS3,
    tokens=ImageTokens("<image>", "<image>", "<fake_token_around_image><global-img>", "<fake_token_around_image>"),
    resize_mode=ResizeMode.TILES,
    resample=Resample.LANCZOS,
    merge_size=2,
    projector=("mm.model.fc",),
)
GEMMA3 = Tower(
    projector_type="gemma3",
    hf_names=tensor_names.GEMMA3,
    tokens=ImageTokens("<start_of_image>", "<image_soft_token>", "\n\n<start_of_image>", "<end_of_image>\n\n"),
    resize_mode=ResizeMode.SQUARE,
    resample=Resample.BILINEAR,
    merge=StageInput.AVERAGED,
    merge_size=4,
    projector=("mm.input_projection",),
    text_attention=ImageAttention.BIDIRECTIONAL,
)
LLAVA = Tower(
    projector_type="mlp",
    hf_names=tensor_names.LLAVA,
    tokens=ImageTokens("<image>", "<image>"),
    resize_mode=ResizeMode.CENTER_CROP,
    image_mean=CLIP_MEAN,
    image_std=CLIP_STD,
    has_patch_bias=False,
    has_class_token=True,
    has_pre_norm=True,
    epsilon=1e-5,
    activation="quick_gelu",
    has_post_norm=False,
)

QWEN3_VL = Tower(
    projector_type="qwen3vl_merger",
    hf_names=tensor_names.QWEN3_VL,
    tokens=ImageTokens(
        "<|vision_start|><|image_pad|><|vision_end|>", "<|image_pad|>", "<|vision_start|>", "<|vision_end|>"
    ),
    resize_mode=ResizeMode.PIXEL_RANGE,
    pixel_range=(256 * 256, 4096 * 4096),
    frame_count=2,
    position_table=PositionTable.INTERPOLATED,
    rope=VisionRope.NEOX,
    merge_size=2,
    uses_mrope=True,
    is_mrope_interleaved=True,
)
QWEN2_VL = replace(
    QWEN3_VL,
    projector_type="qwen2vl_merger",
    hf_names=tensor_names.QWEN2_VL,
    image_mean=CLIP_MEAN,
    image_std=CLIP_STD,
    pixel_range=(56 * 56, 3584 * 3584),
    has_patch_bias=False,
    position_table=PositionTable.NONE,
    activation="quick_gelu",
    is_mrope_interleaved=False,
)
QWEN25_VL = replace(
    QWEN2_VL,
    projector_type="qwen2.5vl_merger",
    use_layer_norm=False,
    activation="silu",
    is_gated=True,
    has_windows=True,
)

PIXTRAL = Tower(
    projector_type="pixtral",
    hf_names=tensor_names.PIXTRAL,
    tokens=ImageTokens("[IMG]", "[IMG]", suffix="[IMG_END]"),
    resize_mode=ResizeMode.LONGEST_EDGE,
    image_mean=CLIP_MEAN,
    image_std=CLIP_STD,
    has_patch_bias=False,
    position_table=PositionTable.NONE,
    has_pre_norm=True,
    use_layer_norm=False,
    has_biases=False,
    epsilon=1e-5,
    activation="gelu",
    is_gated=True,
    rope=VisionRope.ALTERNATING,
    has_post_norm=False,
    merge=StageInput.INTERLEAVED,
    projector=("mm.1", "mm.2"),
)

GEMMA4 = Tower(
    projector_type="gemma4v",
    hf_names=tensor_names.GEMMA4,
    tokens=ImageTokens("<|image|>", "<|image|>", "<|image>", "<image|>"),
    resize_mode=ResizeMode.TOKEN_BUDGET,
    image_mean=(0.0, 0.0, 0.0),
    image_std=(1.0, 1.0, 1.0),
    centers_pixels=True,
    has_patch_bias=False,
    position_table=PositionTable.PER_AXIS,
    use_layer_norm=False,
    has_biases=False,
    is_gated=True,
    rope=VisionRope.NEOX_PER_AXIS,
    rope_base=100.0,
    has_sandwich_norms=True,
    has_post_norm=False,
    merge=StageInput.AVERAGED,
    merge_size=3,
    projector=("mm.input_projection",),
    text_attention=ImageAttention.BIDIRECTIONAL_IF_SLIDING,
)
GEMMA4_UNIFIED = replace(
    GEMMA4,
    projector_type="gemma4uv",
    hf_names=tensor_names.GEMMA4_UNIFIED,
    centers_pixels=False,
    has_patch_bias=True,
    has_encoder=False,
    use_layer_norm=True,
    text_attention=ImageAttention.BIDIRECTIONAL,
)

TOWERS = {tower.projector_type: tower for tower in list(globals().values()) if isinstance(tower, Tower)}
