"""TensorFlow and its adapter, imported only by the workers whose tests use them."""

import pytest


@pytest.fixture(scope="module")
def tf():
    import tensorflow

    return tensorflow


@pytest.fixture(scope="module")
def adapter():
    from tfstream.adapters import tensorflow

    return tensorflow
