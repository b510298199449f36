"""A draft model that is named for a model that does not generate."""

from msgspec import structs

from puna.registry import resolve_or_pull
from puna.runtime.memory.load_planner import LoadPlanner
from tests.support.tiny import write_tiny_directory


def test_an_embedding_model_reports_why_it_has_no_draft(tmp_path, monkeypatch):
    monkeypatch.delenv("PUNA_SPECULATE", raising=False)
    target = write_tiny_directory(tmp_path / "target", is_causal=False)
    draft = write_tiny_directory(tmp_path / "draft")

    planner = LoadPlanner(structs.replace(resolve_or_pull(str(target)), draft=str(draft)))

    assert planner.draft is None
    assert "Only a generative model" in str(planner.draft_error)
