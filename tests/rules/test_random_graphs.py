"""Random graphs against onnxruntime. For a long run, see `fuzz/__main__.py`."""

from collections import Counter

from hypothesis import given, note, settings

from tests.rules.fuzz.trial import check, drafts

GRAPHS = 350


def test_random_graphs():
    seen = Counter()

    @settings(max_examples=GRAPHS)
    @given(drafts(GRAPHS))
    def agrees_with_onnxruntime(draft):
        note(draft.case())
        seen.update(check(draft))

    agrees_with_onnxruntime()
    assert seen["padded"] > 0.6 * GRAPHS
    assert min(seen["chunked"], seen["rejected"]) > 0.05 * GRAPHS
