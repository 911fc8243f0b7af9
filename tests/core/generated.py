"""Hypothesis strategies that reach the ends of each field's range."""

from hypothesis import settings
from hypothesis import strategies as st

from ratelimitly_core import LatencyGuard, ResourceRequest, ServiceLatencyReport
from tests.core import reference


def fewer_examples(divisor):
    """Settings for a costly property. It still grows with the long profile."""
    return settings(max_examples=settings().max_examples // divisor)


def unsigned(bits):
    return st.sampled_from([0, 1, 2**bits - 1]) | st.integers(0, 2**bits - 1)


u32s = unsigned(32)
ids = st.binary(min_size=16, max_size=16)
modes = st.sampled_from(reference.MODES)
# What `st.text` draws from, without the second that hypothesis takes to try UTF-8 on each one.
characters = st.characters(exclude_categories=["Cs"])
labels = st.text(characters, max_size=20) | st.binary(max_size=20)
resources = st.builds(ResourceRequest, ids, u32s, u32s, unsigned(16))
guards = st.builds(LatencyGuard, ids, u32s, u32s, u32s, u32s)
samples = st.builds(ServiceLatencyReport, ids, u32s, u32s, u32s, u32s)
key_payloads = st.builds(
    reference.key_payload,
    key_id=unsigned(64),
    secret=st.binary(min_size=32, max_size=32),
    buckets=st.integers(0, 24),
    services=st.integers(0, 24),
    labels=st.integers(0, 31),
    buffer=st.integers(0, 15),
    ttl=st.integers(1, 200),
    window=st.integers(0, 31),
)
keys = st.builds(reference.key_text, modes, key_payloads)
