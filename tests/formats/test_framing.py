from hypothesis import given
from hypothesis import strategies as st

from promptweir.formats.framing import SseDecoder, encode_sse_event


@given(
    st.lists(st.tuples(st.sampled_from([None, "ping"]), st.text("a é\u2028\n:", max_size=9)), max_size=5),
    st.sampled_from([b"\n", b"\r", b"\r\n"]),
    st.integers(1, 9),
)
def test_sse_decoder_is_independent_of_chunk_size_and_line_ending(events, line_ending, chunk_size):
    stream = b"\xef\xbb\xbf" + b"".join(encode_sse_event(data, name) for name, data in events).replace(
        b"\n", line_ending
    )
    decoder, chunks = SseDecoder(), (stream[start : start + chunk_size] for start in range(0, len(stream), chunk_size))
    assert [event for chunk in chunks for event in decoder.decode_chunk(chunk)] == events
