import pytest

from figleaf.core.errors import FigleafError
from figleaf.training.skin import dinov2
from tests.needs import IS_CI


def require_dinov2():
    """Return the path of DINOv2's weights. Skip the test outside CI, or if the hub rejects it."""
    if not IS_CI:
        pytest.skip("downloads 88 MB; set CI=true to run it")
    try:
        return dinov2.download_checkpoint()
    except FigleafError as error:
        if "the hub answered 40" in str(error):
            pytest.skip(str(error))
        raise
