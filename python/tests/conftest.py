import pytest
from servers import bucket, s3_server  # noqa: F401


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLFEED_CACHE_DIR", str(tmp_path / ".cache"))
    # Gloo would otherwise listen on the address of the host's name.
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
