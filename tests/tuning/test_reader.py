"""Traffic files as people save them: the right sizes, or a message with the line."""

import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynshape._errors import ConfigError, DynshapeWarning
from dynshape._tools import traffic as reader
from dynshape._tools.traffic import read_traffic
from dynshape._tools.traffic.cells import KnownDims
from tests.tuning.conftest import counts_of

TABLE = "batch,length,count\n1,12,40\n1,128,2\n4,2500,1\n"
COUNTS = {(1, 12): 40, (1, 128): 2, (4, 2500): 1}
ROWS = TABLE.partition("\n")[2]
ANY = KnownDims()
MODEL = KnownDims(["batch_size", "sequence_length"], complete=True)

TABLES = {
    "version 1": TABLE,
    "semicolons": TABLE.replace(",", ";"),
    "tabs": TABLE.replace(",", "\t"),
    "spaces": TABLE.replace(",", "   "),
    "spaces after commas": TABLE.replace(",", ", "),
    "CRLF": TABLE.replace("\n", "\r\n"),
    "CR": TABLE.replace("\n", "\r"),
    "no last newline": TABLE.rstrip(),
    "byte-order mark": TABLE.encode("utf-8-sig"),
    "UTF-16": TABLE.replace(",", "\t").encode("utf-16"),
    "UTF-16 big-endian": ("\ufeff" + TABLE).encode("utf-16-be"),
    "Windows code page": ("Größen im März\n" + TABLE).encode("cp1252"),
    "blank rows": "\n" + TABLE.replace("\n", "\n\n,,\n  \n"),
    "trailing separators": TABLE.replace("\n", ",,\n"),
    "title": "Traffic, week 12 of 2025\n\n" + TABLE,
    "title in a sheet": "Traffic;;\nExported;2025;\n;;\n" + TABLE.replace(",", ";"),
    "remarks": "# from the gateway\n" + TABLE + "# the end\n",
    "separator hint": "sep=;\n" + TABLE.replace(",", ";"),
    "upper-case count": TABLE.replace("count", "COUNT"),
    "quotes": '"batch","length","count"\n"1","12","40"\n"1","128","2"\n"4","2500","1"\n',
    "decimal points": "batch,length,count\n1.0,12.0,40.0\n1.00,128.000,2\n4,2.5e3,1\n",
    "decimal commas": "batch;length;count\n1,0;12,0;40\n1;128,00;2\n4;2,5E+03;1\n",
    "spaced thousands": TABLE.replace("2500", "2\u202f500"),
    "count first": "count,batch,length\n40,1,12\n2,1,128\n1,4,2500\n",
    "pandas index": ",batch,length,count\n0,1,12,40\n1,1,128,2\n2,4,2500,1\n",
    "numpy.savetxt": "# batch length count\n1e0 1.2e1 4e1\n1 128 2\n4 2.500000e+03 1\n",
    "joined files": "batch,length,count\n1,12,39\n\ufeff" + TABLE.replace("40", "1"),
    "count of zero": TABLE + "9,9,0\n",
    "marked version": "batch,length,count,dynshape_format\n" + ROWS.replace("\n", ",1\n"),
}


@pytest.mark.parametrize("content", TABLES.values(), ids=TABLES)
def test_tables(saved, content):
    traffic = read_traffic(saved(content), ANY)
    assert traffic.names == ("batch", "length")
    assert counts_of(traffic) == COUNTS


@pytest.mark.parametrize(
    "content",
    [
        "12\n128\n12\n",
        "\ufeff12\r\n\r\n128.0\r\n12",
        "12,\n128,\n12,\n",
        "12, 128, 12\n",
        "12 128 12",
        "[12, 128, 12]",
        "[12,128,12]",
        "012,128,0012",
        "[\n  12,\n  128,\n  12\n]\n",
        "Lengths seen on Monday\n\n12\n128\n12\n",
        "# lengths\n12\n128\n12\n",
    ],
)
def test_bare_lists(saved, content):
    traffic = read_traffic(saved(content), ANY)
    assert traffic.names == ()
    assert counts_of(traffic) == {(12,): 2, (128,): 1}


@pytest.mark.parametrize("title", ["", "Lengths on Monday\n", "Lengths\n\n"])
def test_one_named_column(saved, title):
    traffic = read_traffic(saved(f"{title}length\n12\n128\n12\n"), ANY)
    assert traffic.names == ("length",)
    assert counts_of(traffic) == {(12,): 2, (128,): 1}


def test_headings_are_matched_to_known_dims(saved):
    traffic = read_traffic(saved("Batch Size;SEQUENCE_LENGTH\n1;12\n"), MODEL)
    assert traffic.names == ("batch_size", "sequence_length")


def test_columns_of_text_are_ignored_with_a_warning(saved):
    path = saved('time,text,length\n2025-03-01 10:00,"Hi, you",3\n2025-03-01 10:01,Bye,2\n')
    with pytest.warns(DynshapeWarning, match="ignoring 'time', 'text'"):
        assert counts_of(read_traffic(path, ANY)) == {(3,): 1, (2,): 1}


def test_with_a_model_other_numbers_are_ignored_too(saved):
    with pytest.warns(DynshapeWarning, match="ignoring 'ms'"):
        traffic = read_traffic(saved("sequence_length,ms\n12,0.25\n"), MODEL)
    assert counts_of(traffic) == {(12,): 1}
    with pytest.raises(ConfigError, match="batch_size, sequence_length"):
        read_traffic(saved("tokens,count\n12,1\n"), MODEL)


@pytest.mark.parametrize("row", [0, 1, 3])
@pytest.mark.parametrize("header", ["", "length\n", "length;count\n"])
@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("12.5", "not a whole number"),
        ("-3", "negative"),
        ("1.500", "ambiguous"),
        ('"1,500"', "ambiguous"),
        ("1e99", "too large"),
        ("NaN", "not a number"),
        ("#DIV/0!", "not a number"),
        ("about 12", "not a number"),
    ],
)
def test_a_bad_cell_is_reported_with_its_line(saved, header, row, cell, cause):
    cells = ["12", "36", "128"]
    cells.insert(row, cell)
    end = ";1\n" if "count" in header else "\n"
    line = row + 1 + bool(header)
    with pytest.raises(ConfigError, match=rf"traffic\.csv, line {line}: .*{cause}"):
        read_traffic(saved(header + end.join(cells) + end), ANY)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "found no sizes"),
        ("length,count\n", "line 1: found no sizes"),
        ("length,count\n12,0\n", "every count is 0"),
        ("count\n12\n", "none of the columns"),
        ("length,count\n12,1\n36,\n", "line 3: in column 'count', the cell is empty"),
        ("length,count\n12,1\n1,500,2\n36,1\n", "line 3: the row has 3 cells"),
        (TABLE + "Total,,43\n", "line 5: in column 'batch', 'Total'"),
        ("length\noops\n12\n36\n", "line 2: .*'oops'"),
        ("1,12\n1,36\n", "line 1: .*no header"),
        ("1,500\n", "line 1: .*no header"),
        ("[16,000, 32,000]", "'16,000' is ambiguous"),
        ("[800, 1,500, 2,500]", "'1,500' is ambiguous"),
        ("800, 1,200,500", "'1,200,500' is ambiguous"),
        ("[16,000]", "'16,000' is ambiguous"),
        ("16,000,32,000", "'16,000' is ambiguous"),
        ("16 000 32 000", "'16 000' is ambiguous"),
        ("[12,0, 128,0]", "'12,0' is ambiguous"),
        ("12, 1.5, 36", "item 2: '1.5'"),
        ("length,length\n1,2\n", "two columns are called 'length'"),
        ("length,dynshape_format\n12,2\n", "format 2.*upgrade dynshape"),
        (b"PK\x03\x04\x14\x00\x00\x00", "not a text file"),
        pytest.param("12," * 10**6, "line 1: the line is too long", id="endless line"),
    ],
)
def test_files_that_are_refused(saved, content, message):
    with pytest.raises(ConfigError, match=message):
        read_traffic(saved(content), ANY)


@pytest.mark.parametrize("name", ["missing.csv", "."])
def test_a_file_that_cannot_be_opened(tmp_path, name):
    with pytest.raises(ConfigError, match="cannot read the traffic file"):
        read_traffic(tmp_path / name, ANY)


@pytest.mark.filterwarnings("ignore::dynshape._errors.DynshapeWarning")
@given(st.lists(st.sampled_from([*"12,;\t \n\n\n\"'#.-e[]a%", "count", "'%FF"])).map("".join))
def test_any_text_is_read_or_refused(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text(text)
    try:
        assert read_traffic(path, ANY).counts.sum() > 0
    except ConfigError as error:
        assert "any.csv" in str(error)


def test_lines_are_counted_across_blocks(saved, monkeypatch):
    monkeypatch.setattr(reader, "_BLOCK", 64)
    content = "length\r\n" + "12\r\n\r\n128\r\n" * 100
    assert counts_of(read_traffic(saved(content), ANY)) == {(12,): 100, (128,): 100}
    with pytest.raises(ConfigError, match="line 302: "):
        read_traffic(saved(content + "x\r\n"), ANY)


def test_ten_million_rows(saved):
    path = saved(b"length\n" + b"".join(b"%d\n" % size for size in range(1, 101)) * 100_000)
    assert counts_of(read_traffic(path, ANY)) == {(size,): 100_000 for size in range(1, 101)}
    path.unlink()


def test_memory_does_not_grow_with_the_file(saved, monkeypatch):
    monkeypatch.setattr(reader, "_BLOCK", 2**12)
    monkeypatch.setattr(reader, "_EXACT_COMBINATIONS", 2**8)

    def peak(rows):
        path = saved("".join(f"{size}\n" for size in range(10**6, 10**6 + rows)))
        tracemalloc.start()
        try:
            assert read_traffic(path, ANY).counts.sum() == rows
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(3_000) * 1.5 > peak(30_000)
