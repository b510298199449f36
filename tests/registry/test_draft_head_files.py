"""Which draft head a GGUF gets, in a directory and in a Hub repository."""

from pathlib import Path

import pytest

from puna.registry import pull_model
from puna.store import resolve_local_model
from puna.store.draft_head_files import select_draft_head


@pytest.mark.parametrize(
    ("expected", "others"),
    [
        ("mtp-a-Q4_K_M.gguf", ["mtp-a-Q8_0.gguf", "mtp-b-Q4_K_M.gguf"]),
        ("MTP/mtp-a-Q4_0.gguf", ["mtp-a-BF16.gguf"]),
        ("mtp-a.gguf", ["eagle3-a-Q4_K_M.gguf"]),
        (None, ["mtp-b-Q4_K_M.gguf", "a-MTP-Q8_0.gguf"]),
    ],
)
def test_a_local_gguf_gets_only_a_head_with_its_name(tmp_path, store, expected, others):
    for name in filter(None, ("a-Q4_K_M.gguf", expected, *others)):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    assert resolve_local_model(str(tmp_path / "a-Q4_K_M.gguf")).draft == (str(tmp_path / expected) if expected else "")


def test_a_repository_head_needs_no_matching_name_unless_it_is_ambiguous():
    assert select_draft_head("a.gguf", ["mtp-Q8_0.gguf"], is_repository=True) == "mtp-Q8_0.gguf"
    assert select_draft_head("a.gguf", ["mtp-b.gguf", "mtp-c.gguf"], is_repository=True) is None


def test_a_pull_stores_the_head_and_adds_it_to_an_earlier_pull(hub, gguf_path):
    hub["Org/G"] = {"m-Q8_0.gguf": gguf_path.read_bytes()}
    pull_model("hf.co/Org/G")
    assert not resolve_local_model("hf.co/Org/G").draft
    hub["Org/G"] |= {"MTP/mtp-m-Q8_0.gguf": b"head", "MTP/mtp-m-BF16.gguf": b"larger head"}

    pull_model("hf.co/Org/G")

    assert Path(resolve_local_model("hf.co/Org/G").draft).read_bytes() == b"head"
