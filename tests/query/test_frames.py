import itertools
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wow.query import DisconnectedError
from wow.query._frames import FrameParser, frame, server_failure

seeded = settings(derandomize=True, deadline=None, max_examples=150)

numbers = st.integers(0, 2**64 - 1)
contents = st.binary(max_size=60)
requests = st.lists(st.tuples(st.just(0), numbers, contents), max_size=6)
replies = st.lists(
    st.tuples(st.sampled_from([1, 2]), numbers, contents)
    | st.tuples(st.just(3), st.just(0), contents),
    max_size=6,
)
streams = st.tuples(st.just(FrameParser.of_requests), requests) | st.tuples(
    st.just(FrameParser.of_replies), replies
)
piece_sizes = st.lists(st.integers(1, 50), min_size=1, max_size=8)
# Random bytes almost never pass the length check, so small words lead deeper into a header.
garbage = st.lists(
    st.binary(max_size=9)
    | st.sampled_from([0, 1, 2, 3, 4, 8, 15, 16, 20]).map(struct.Struct(">I").pack)
).map(b"".join)


def spell(kind, number, content):
    """A frame as the manual describes it, without the code under test."""
    rest = struct.pack(">II", 1, kind) + (b"" if kind == 3 else struct.pack(">Q", number)) + content
    return struct.pack(">I", len(rest)) + rest


def parse(parser, data, sizes):
    frames, position = [], 0
    try:
        for size in itertools.cycle(sizes):
            if position >= len(data):
                return frames, None
            parser.receive(data[position : position + size])
            position += size
            while (parsed := parser.next_frame()) is not None:
                frames.append(parsed)
    except DisconnectedError as error:
        return frames, error.error


@seeded
@given(streams, piece_sizes)
def test_frames_come_out_the_same_however_they_are_split(stream, sizes):
    parser, frames = stream[0](), stream[1]
    assert parse(parser, b"".join(spell(*it) for it in frames), sizes) == (frames, None)
    assert parser.buffered_bytes == 0


@seeded
@given(streams, garbage, piece_sizes)
def test_garbage_gives_one_verdict_however_split_and_spares_the_frames_before(stream, junk, sizes):
    new_parser, frames = stream
    data = b"".join(spell(*it) for it in frames) + junk
    parser = new_parser()
    parsed, error = parse(parser, data, sizes)
    assert (parsed, error) == parse(new_parser(), data, [len(data)])
    assert parsed[: len(frames)] == frames
    consumed = b"".join(spell(*it) for it in parsed)
    assert data.startswith(consumed)
    if error is None:
        assert len(consumed) + parser.buffered_bytes == len(data)
    else:
        assert parse(parser, spell(0, 1, b"") + spell(1, 1, b""), [100]) == ([], error)


@seeded
@given(numbers, contents, st.data())
def test_a_frame_cut_short_is_awaited(number, content, data):
    whole = spell(0, number, content)
    cut = whole[: data.draw(st.integers(0, len(whole) - 1))]
    assert parse(FrameParser.of_requests(), cut, [1]) == ([], None)


@seeded
@given(st.integers(0, 40) | st.integers(2**20 - 2, 2**20 + 2) | st.integers(0, 2**32 - 1))
def test_a_length_is_judged_by_its_four_bytes_alone(length):
    _, error = parse(FrameParser.of_requests(), struct.pack(">I", length), [1])
    assert error == (None if 16 <= length <= 2**20 else "bad_length")


@pytest.mark.parametrize(
    ("words", "error"),
    [((16, 2), "unknown_version"), ((16, 1, 0), "bad_type"), ((15, 1, 1), "bad_length")],
)
def test_a_reply_is_refused_at_its_first_wrong_field(words, error):
    data = struct.pack(f">{len(words)}I", *words)
    assert parse(FrameParser.of_replies(), data, [1]) == ([], error)


def test_frames_are_written_as_the_manual_says():
    assert frame(1, 7, b"{}") == spell(1, 7, b"{}")
    failure = server_failure(DisconnectedError("code", "Why."))
    assert failure == spell(3, 0, b'{"error":"code","message":"Why."}')
