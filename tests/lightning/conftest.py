import gc

import pytest


@pytest.fixture(autouse=True, scope="package")
def _quick_collections():
    """Each retraining collects garbage, which takes long if it must visit every imported module."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()
