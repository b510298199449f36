"""A tiny random model of every vision tower, saved by transformers, with the outputs of its processor and its model."""

import copy
import importlib
import json
import sys
from dataclasses import dataclass, replace
from io import BytesIO
from itertools import pairwise
from pathlib import Path

import numpy as np
from PIL import Image as PillowImage
from PIL import ImageDraw, ImageFont

from puna.protocol import Image, Message, Options, Request
from tests.support.model_configs import DECODERS
from tests.support.tiny import write_tokenizer

REPLY_LENGTH = 3

_SPECIAL_TOKENS = [
    *("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
    *(f"<row_{row}_col_{column}>" for row in range(1, 4) for column in range(1, 4)),
    *("<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"),
    *("<start_of_image>", "<image_soft_token>", "<end_of_image>"),
    *("<|image>", "<|image|>", "<image|>", "<|video|>", "<|audio|>"),
    *("[IMG]", "[IMG_BREAK]", "[IMG_END]"),
]
_TOKEN_IDS = {token: 263 + index for index, token in enumerate(_SPECIAL_TOKENS)}
# A space precedes each text part but not a string, so a test fails unless the template gets parts.
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}PLACEHOLDER{% else %} {{ part.text }}{% endif %}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class _TowerSettings:
    model_type: str
    text_config: dict
    vision_config: dict
    outer_config: dict
    placeholder: str
    image_processor: tuple[str, dict]  # the class name's stem, and its arguments
    processor: tuple[str, dict]


def _get_text_config(name, **changes):
    model_type, settings = DECODERS[name]
    return {"model_type": model_type, **settings, "max_position_embeddings": 2048} | changes


def _make_qwen_settings(model_type, text_config, vision_config, sections, processor="Qwen3VL"):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections}
    rope |= {"partial_rotary_factor": 0.5} if model_type in ("qwen3_5", "qwen4_exp") else {}
    tokens = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    return _TowerSettings(
        model_type,
        {key: value for key, value in text_config.items() if key != "model_type"} | {"rope_parameters": rope},
        {"depth": 3, "num_heads": 2, "patch_size": 4} | vision_config,
        {f"{role}_token_id": _TOKEN_IDS[f"<|{token}|>"] for role, token in tokens.items()},
        "<|vision_start|><|image_pad|><|vision_end|>",
        ("Qwen2VL", {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 6400}}),
        (processor, {"video_processor": None}),
    )


def _make_gemma4_settings(text_changes, vision_changes):
    return _TowerSettings(
        "gemma4",
        _get_text_config("gemma4", sliding_window=48, **text_changes),
        _VIT | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 840} | vision_changes,
        {f"{role}_token_id": _TOKEN_IDS[f"<|{role}|>"] for role in ("image", "video", "audio")},
        "<|image|>",
        ("Gemma4", {"patch_size": 4, "max_soft_tokens": 70}),
        ("Gemma4", {"feature_extractor": None, "video_processor": None}),
    )


_VIT = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 4}
_QWEN_VIT = {"hidden_size": 48, "intermediate_size": 80, "out_hidden_size": 64}
_PIXTRAL_VIT = _VIT | {"model_type": "pixtral", "image_size": 80, "hidden_act": "silu"}
_PIXTRAL_PROCESSOR = ("Pixtral", {"patch_size": 4, "size": {"longest_edge": 80}})

TOWER_SETTINGS = {
    "smolvlm": _TowerSettings(
        "idefics3",
        _get_text_config("llama"),
        _VIT | {"image_size": 32},
        {"image_token_id": _TOKEN_IDS["<image>"], "scale_factor": 4},
        "<image>",
        ("Idefics3", {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}),
        ("Idefics3", {"image_seq_len": 4}),
    ),
    "gemma3": _TowerSettings(
        "gemma3",
        _get_text_config("gemma3"),
        _VIT | {"image_size": 80},
        {"image_token_index": _TOKEN_IDS["<image_soft_token>"], "mm_tokens_per_image": 25},
        "<start_of_image>",
        ("Gemma3", {"size": {"height": 80, "width": 80}}),
        ("Gemma3", {"image_seq_length": 25}),
    ),
    "llava": _TowerSettings(
        "llava",
        _get_text_config("llama"),
        _VIT | {"model_type": "clip_vision_model", "image_size": 32},
        {"image_token_index": _TOKEN_IDS["<image>"]},
        "<image>",
        ("CLIP", {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}),
        ("Llava", {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}),
    ),
    "qwen2-vl": _make_qwen_settings(
        "qwen2_vl", _get_text_config("qwen2"), {"embed_dim": 48, "hidden_size": 64}, [2, 3, 3], "Qwen2VL"
    ),
    "qwen2.5-vl": _make_qwen_settings(
        "qwen2_5_vl",
        _get_text_config("qwen2"),
        _QWEN_VIT | {"window_size": 24, "fullatt_block_indexes": [1]},
        [2, 3, 3],
        "Qwen2_5_VL",
    ),
    "qwen3-vl": _make_qwen_settings(
        "qwen3_vl",
        _get_text_config("qwen3", num_hidden_layers=3),
        _QWEN_VIT | {"num_position_embeddings": 36, "deepstack_visual_indexes": [0, 2]},
        [8, 4, 4],
    ),
    "qwen3.5": _make_qwen_settings(
        "qwen3_5", _get_text_config("qwen3.5"), _QWEN_VIT | {"num_position_embeddings": 36}, [3, 3, 2]
    ),
    "qwen4": _make_qwen_settings(
        "qwen4_exp", _get_text_config("qwen4-exp-moe"), _QWEN_VIT | {"num_position_embeddings": 36}, [3, 3, 2]
    ),
    "mistral3": _TowerSettings(
        "mistral3",
        _get_text_config("mistral-nemo"),
        _PIXTRAL_VIT,
        {"image_token_index": _TOKEN_IDS["[IMG]"], "tie_word_embeddings": False},
        "[IMG]",
        _PIXTRAL_PROCESSOR,
        ("Pixtral", {"patch_size": 4, "spatial_merge_size": 2}),
    ),
    "pixtral": _TowerSettings(
        "llava",
        _get_text_config("mistral-nemo"),
        _PIXTRAL_VIT,
        {
            "image_token_index": _TOKEN_IDS["[IMG]"],
            "vision_feature_layer": -1,
            "vision_feature_select_strategy": "full",
        },
        "[IMG]",
        _PIXTRAL_PROCESSOR,
        ("Pixtral", {"patch_size": 4}),
    ),
    "gemma4": _make_gemma4_settings({"use_bidirectional_attention": "vision"}, {"standardize": True}),
    "gemma4-e2b": _make_gemma4_settings({"use_bidirectional_attention": None}, {"use_clipped_linears": True}),
}
TOWER_SETTINGS["gemma4-unified"] = replace(
    TOWER_SETTINGS["gemma4"],
    model_type="gemma4_unified",
    text_config=_get_text_config(
        "gemma4-unified",
        sliding_window=80,  # as in the published model, it is longer than an image
        num_hidden_layers=3,
        layer_types=["full_attention", "sliding_attention", "full_attention"],
        use_bidirectional_attention="vision",
    ),
    vision_config={"patch_size": 4, "mm_embed_dim": 64, "output_proj_dims": 64, "mm_posemb_size": 280},
    # Its own image processor needs torchvision. This one gives the same patches, of 3 x 4 pixels per side.
    image_processor=("Gemma4", {"patch_size": 12, "pooling_kernel_size": 1, "max_soft_tokens": 70}),
)


def make_png(width, height, seed=0):
    """Return smooth random colors with noise, so that both the resize filter and the patch order matter."""
    rng = np.random.default_rng(seed)
    smooth = PillowImage.fromarray(rng.integers(0, 200, (5, 7, 3), np.uint8)).resize((width, height))
    file = BytesIO()
    PillowImage.fromarray(np.asarray(smooth) // 4 * 3 + rng.integers(0, 64, (height, width, 3), np.uint8)).save(
        file, "PNG"
    )
    return file.getvalue()


CHATS = {
    "square": (Message("user", "What is it?", images=(Image(make_png(100, 100)),)),),
    "wide": (Message("user", "Look: here", images=(Image(make_png(203, 61, 1), 5),)),),
    "tiny": (Message("user", "And this?", images=(Image(make_png(9, 2, 2)),)),),
    "several": (
        Message("user", "One, two.", images=(Image(make_png(45, 90, 3)), Image(make_png(33, 20, 4), 4))),
        Message("assistant", "Yes."),
        Message("user", "Three", images=(Image(make_png(45, 90, 3), 5),)),
    ),
}


@dataclass(frozen=True)
class ReferenceOutput:
    prompt_ids: list[int]
    logprobs: np.ndarray  # for each token of the greedy reply


@dataclass(frozen=True)
class TinyVisionModel:
    directory: Path
    expected: dict[str, ReferenceOutput]  # for each of CHATS


def make_request(messages, reply_length=REPLY_LENGTH, **fields):
    options = Options(temperature=0, num_predict=reply_length, repeat_penalty=1.0)
    return Request(messages=tuple(messages), options=options, top_logprobs=20, ignore_eos=True, **fields)


def compute_reference_output(model, processor, messages, reply_length=REPLY_LENGTH):
    import torch

    chat = [{"role": message.role, "content": _split_content(message)} for message in messages]
    images = [PillowImage.open(BytesIO(image.data)) for message in messages for image in message.images]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=[text], images=[images], return_tensors="pt")
    with torch.no_grad():
        output = model.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=reply_length,
            eos_token_id=[1 << 20],  # outside the vocabulary
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        )
    return ReferenceOutput(inputs["input_ids"][0].tolist(), torch.cat(output.logits).log_softmax(-1).numpy())


def _split_content(message):
    if not message.images:
        return message.content
    offsets = [0, *(image.offset for image in message.images), len(message.content)]
    parts = []
    for start, end in pairwise(offsets):
        parts += [{"type": "text", "text": message.content[start:end]}] * (start < end) + [{"type": "image"}]
    return parts[:-1]


def make_tiny_vision_model(name, directory):
    import torch
    import transformers

    settings = TOWER_SETTINGS[name]
    sections = copy.deepcopy({"text_config": settings.text_config, "vision_config": settings.vision_config})
    config = transformers.AutoConfig.for_model(settings.model_type, **sections, **settings.outer_config)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for key, values in model.state_dict().items():
            if values.is_floating_point():  # the others are hash constants
                _randomize_tensor(name, key, values)
    model.save_pretrained(directory)
    processor = _create_processor(settings, directory)
    expected = {chat: compute_reference_output(model, processor, messages) for chat, messages in CHATS.items()}
    return TinyVisionModel(directory, expected)


def _randomize_tensor(name, key, values):
    """The default initialization (small weights, unit norms, zero biases, no clipping) would hide most errors."""
    if key.endswith(("put_min", "put_max")):
        values.uniform_(1.0, 2.0).mul_(-1 if key.endswith("min") else 1)
    elif key.endswith(("std_bias", "std_scale", "class_embedding")):
        values.normal_()
    elif values.ndim <= 1 or "norm" in key or key.endswith("bias"):
        values += values.clone().normal_(std=0.2)
    else:
        values.normal_(std=0.4 if "conv1d" in key else 0.1)
    if "gemma4" in name and "q_norm" in key:
        values /= 4  # Gemma 4's attention scale is part of this weight
    values.copy_(values.bfloat16())  # so that conversion to 16 bits is exact


def _create_processor(settings, directory):
    """Write the tokenizer and the image processor's config, and return transformers' processor for them."""
    import transformers
    from tokenizers import Tokenizer

    write_tokenizer(directory)
    backend = Tokenizer.from_file(str(directory / "tokenizer.json"))
    backend.add_special_tokens(_SPECIAL_TOKENS)
    backend.add_tokens([f"<extra{index}>" for index in range(320 - backend.get_vocab_size())])
    backend.save(str(directory / "tokenizer.json"))
    template = _CHAT_TEMPLATE.replace("PLACEHOLDER", settings.placeholder)
    config_path = directory / "tokenizer_config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"chat_template": template}))
    token_roles = {
        "gemma3": ("<start_of_image>", "<image_soft_token>", "<end_of_image>"),
        "gemma4": ("<|image>", "<|image|>", "<image|>", "<extra0>", "<extra1>"),
    }.get(settings.model_type.removesuffix("_unified"), ())
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<|endoftext|>",
        extra_special_tokens=dict(
            zip(("boi_token", "image_token", "eoi_token", "boa_token", "eoa_token"), token_roles, strict=False)
        ),
    )
    class_stem, arguments = settings.image_processor
    image_processor = getattr(transformers, f"{class_stem}ImageProcessorPil")(**arguments)
    image_processor.save_pretrained(directory)
    class_stem, arguments = settings.processor

    class ImageOnlyProcessor(_import_processor_class(class_stem)):
        def check_argument_for_proper_class(self, name, argument):
            """Accept None for the video processor, which would need torchvision."""

    return ImageOnlyProcessor(image_processor=image_processor, tokenizer=tokenizer, chat_template=template, **arguments)


def _import_processor_class(class_stem):
    import transformers

    if class_stem != "Pixtral":
        return getattr(transformers, f"{class_stem}Processor")
    # Its module imports one function from the torchvision image processor, which the Pillow one defines too.
    package = "transformers.models.pixtral"
    pillow_module = importlib.import_module(f"{package}.image_processing_pil_pixtral")
    sys.modules.setdefault(f"{package}.image_processing_pixtral", pillow_module)
    return importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor


def compute_max_logprob_error(model, messages, expected):
    """Assert that puna's prompt ids and greedy reply are `expected`'s. Return the largest error of a top logprob."""
    request = make_request(messages, len(expected.logprobs))
    prepared = model._served_model.prepare_request(request, lambda event: None)
    assert list(map(int, prepared.tokens)) == expected.prompt_ids
    entries = [entry for delta in list(model.events(request))[:-1] for entry in delta.logprobs]
    assert [entry.token for entry in entries] == expected.logprobs.argmax(axis=1).tolist()
    rows = zip(entries, expected.logprobs, strict=True)
    return max(abs(top.logprob - row[top.token]) for entry, row in rows for top in entry.top)


def draw_sign(text, width, height):
    """Return a PNG of white `text` on green."""
    sign = PillowImage.new("RGB", (width, height), "darkgreen")
    font = ImageFont.load_default(min(height // 3, width // len(text)))
    ImageDraw.Draw(sign).text((width / 2, height / 2), text, "white", font, "mm")
    file = BytesIO()
    sign.save(file, "PNG")
    return file.getvalue()


# Each tile takes seconds on real weights, so the tiny image and the square one share a chat.
SIGN_CHATS = {
    "wide": (Message("user", "What does this say?", images=(Image(draw_sign("NO PARKING", 900, 200)),)),),
    "several": (
        Message(
            "user",
            "First: Second: What does the second say?",
            images=(Image(make_png(5, 3), 6), Image(draw_sign("EXIT 42", 400, 400), 14)),
        ),
    ),
}
