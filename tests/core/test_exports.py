import pytest

import ratelimitly_core


def test_each_public_name_is_listed_and_can_be_loaded():
    assert set(ratelimitly_core.__all__) <= set(dir(ratelimitly_core))
    assert all(hasattr(ratelimitly_core, name) for name in ratelimitly_core.__all__)


def test_another_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'Membership'"):
        _ = ratelimitly_core.Membership
