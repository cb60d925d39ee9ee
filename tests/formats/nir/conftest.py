import nir
import pytest

import unscathed as us


@pytest.fixture
def load(tmp_path):
    def written_and_read(graph, **options):
        nir.write(tmp_path / "graph.nir", graph, compression=None)
        return us.load(tmp_path / "graph.nir", **options)

    return written_and_read
