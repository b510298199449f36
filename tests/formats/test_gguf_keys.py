import pytest

from puna.formats.gguf import keys


def test_layer_name_round_trips():
    name = f"{keys.format_layer_name(12)}.attn_q.weight"
    assert keys.split_layer_name(name) == (12, "attn_q.weight")
    assert keys.parse_layer_index(name) == 12


@pytest.mark.parametrize(
    "name",
    ["output.weight", "v.blk.0.attn_q.weight", "blk.x.weight", f"blk.{'9' * 5000}.weight"],
    ids=lambda name: name[:24],
)
def test_name_outside_the_layers_has_no_index(name):
    assert keys.split_layer_name(name) == (None, name)
    assert keys.parse_layer_index(name) == -1
    assert keys.parse_layer_index(name, default=0) == 0
