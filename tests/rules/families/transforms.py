from tests.rules.cases import Case

NGRAMS = """mode="TF", min_gram_length=1, max_gram_length=2, max_skip_count=1,
    ngram_counts=[0,2], ngram_indexes=[0,1,2]"""

CASES = [
    Case("float[b,4,n,2] x", "DFT<inverse=1>(x)"),
    Case("float[b,s,1] x", "DFT<onesided=1>(x, 6)", opset=20),
    Case("float[b,s,1] x", "DFT(x)", static=False),
    Case("float[b,s,1] x", "STFT(x, 2, float[4])"),
    Case("float[b,s,2] x", 'STFT<onesided=0>(x, 1, "", 3)'),
    Case("float[b,n,n] x", "Det(x)"),
    Case(
        "int64[b,s] x", f"TfIdfVectorizer<{NGRAMS}, pool_int64s=[0,1,1,0]>(x)", values={"x": (0, 2)}
    ),
    Case("string[s] x", f'TfIdfVectorizer<{NGRAMS}, pool_strings=["","1","1",""]>(x)'),
    Case("float[n,m] x", "BitCast<to=6>(x)", opset=26),
]
