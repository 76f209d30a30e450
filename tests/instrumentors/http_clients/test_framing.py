import pytest
from hypothesis import given, strategies as st

from softprobe_otel.http.framing import Unchunker
from softprobe_otel.tape.spool import Spool, cut


@given(st.lists(st.binary(min_size=1)), st.lists(st.integers(1, 20)))
def test_chunks_are_found_wherever_the_network_cuts_them(chunks, sizes):
    wire = b"".join(b"%X;note\r\n%b\r\n" % (len(chunk), chunk) for chunk in chunks) + b"0\r\nTrailer: 5\r\n\r\n"
    unchunker, found = Unchunker(), Spool()
    for data in cut([wire], sizes):
        for piece, joined in unchunker.feed(data):
            found.append(piece, joined=joined)
    assert list(cut(found.blocks(), found.sizes)) == chunks
    assert (unchunker.ended, unchunker.malformed) == (True, False)


@pytest.mark.parametrize("size", [b"-1", b"0x5", b"1_0", b"+2", b"five"])
def test_a_size_that_is_not_plain_hexadecimal_ends_the_body(size):
    unchunker = Unchunker()
    assert list(unchunker.feed(size + b"\r\ncontent\r\n")) == []
    assert unchunker.malformed
