import pytest

import ds4mlx


@pytest.fixture
def load(mac):
    """`ds4mlx.load` on the virtual Mac. The test fails if an engine has dropped a kernel by its end."""

    def load(*args, **options):
        engines.append(ds4mlx.load(*args, **options))
        dropped.append(engines[-1]._executor.runner.model.ops.dropped)
        return engines[-1]

    engines = []
    dropped = []
    yield load
    for engine in engines:
        engine.close()
    assert not any(dropped)
    assert mac.counts.launches
