import pytest


@pytest.fixture
def saved(tmp_path):
    """Writes text or bytes, exactly as given, to a traffic file."""

    def save(content):
        path = tmp_path / "traffic.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def counts_of(traffic):
    return dict(zip(map(tuple, traffic.sizes.tolist()), traffic.counts.tolist(), strict=True))
