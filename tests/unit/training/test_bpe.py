from samebits._reproduce.training.post_training.bpe import train_bpe


def test_merges_by_count_then_byte_order():
    assert train_bpe(["zz zz zz cd cd ab ab q"], ["|"], [], 9, 0) == [(b"z", b"z"), (b"a", b"b"), (b"c", b"d")]


def test_phrases_exclude_numbers_markers_and_isolated_words():
    merges = train_bpe(["go to Oslo at 1234|now"] * 2, ["|"], ["Oslo"], 99, 99)
    tokens = {left + right for left, right in merges}
    assert {b"go to ", b"Oslo", b" at ", b"234", b"now"} <= tokens
    assert not any(part in token for token in tokens for part in (b" O", b"lo ", b"1", b"|"))


def test_merges_are_independent_of_text_order():
    texts = ["the cat sat", "a cat ran", "the rat sat on the cat"]
    assert train_bpe(texts, ["|"], [], 20, 20) == train_bpe(texts[::-1], ["|"], [], 20, 20)
