"""Text files as the field writes them give the right table, or say what was guessed."""

import csv
import io
from pathlib import Path

import colfeed
import numpy as np
import pandas as pd
import pytest
from support import as_windows_saves_it, read_with_warnings, table_of, write

ROWS = 60_000
WORLD_BANK = (
    '"Data Source","World Development Indicators",\n\n"Last Updated Date","2024-06-28",\n\n'
    '"Country Name","Code","2021","2022","2023",\n"Aruba","ABW","5","7","",\n"Chad","TCD","9","3","",\n'
    '"Peru","PER","4","8","",\n'
)
YEARS = [("A", 5, 7, None), ("B", 9, 3, None), ("C", 4, 8, None)]
REMARKS = '# Mauna Loa, monthly "means\n#\n' + "# Use of these data, which are free\n" * 200

# The text, its names, its rows, and a part of its one warning.
FILES = [
    ("Name,2021,2022,2023\nA,5,7,\nB,9,3,\nC,4,8,\n", "Name|2021|2022|2023", YEARS, "header => false"),
    (
        'text\ty\n"so it begins\t0\nfine\t1\nand so it ends"\t0\nlast\t1\n',
        "text|y",
        [('"so it begins', 0), ("fine", 1), ('and so it ends"', 0), ("last", 1)],
        "quote => ''",
    ),
    ('text\ty\n"Up" is good\t1\n"Down\t0\n', "text|y", [('"Up" is good', 1), ('"Down', 0)], None),
    ('text,y\n"Up" is good,1\n', "text|y", [('"Up" is good', 1)], "quote => ''"),
    ('text,y\n"a,0\nb",1\n', "text|y", [("a,0\nb", 1)], "look like whole rows"),
    ('text\ty\n"two\nlines"\t0\n"a ""b"""\t1\n', "text|y", [("two\nlines", 0), ('a "b"', 1)], None),
    ('text,y\n"a 5\\" nail",0\n"\\",\\\\",1\n', "text|y", [('a 5" nail', 0), ('",\\', 1)], None),
    ('path,y\n"C:\\a, b\\",0\n', "path|y", [("C:\\a, b\\", 0)], None),
    (
        '18.0  8  307.0\t"car one"\n15.0  6  350.5\t"car two"\n',
        "Col1|Col2|Col3|Col4",
        [(18.0, 8, 307.0, "car one"), (15.0, 6, 350.5, "car two")],
        None,
    ),
    (
        REMARKS + "1958 3 315.7\n1958 4 317.5\n",
        "Col1|Col2|Col3",
        [(1958, 3, 315.7), (1958, 4, 317.5)],
        "title",
    ),
    (REMARKS + "year,ppm\n1958,315.7\n", "year|ppm", [(1958, 315.7)], "skip => 202"),
    ("1::10::5\n1::20::3\n", "Col1|Col2|Col3", [(1, 10, 5), (1, 20, 3)], None),
    (
        "1::Alien: Two, The::Horror|Sci-Fi\n2::Heat::Crime\n",
        "Col1|Col2|Col3",
        [(1, "Alien: Two, The", "Horror|Sci-Fi"), (2, "Heat", "Crime")],
        None,
    ),
    ("1.5D-02  2.0D+00\n-2.5D+01  3.0D+00\n", "Col1|Col2", [(0.015, 2.0), (-25.0, 3.0)], None),
    ("code,y\n12D3,1\n", "code|y", [("12D3", 1)], None),
    (
        "id\tlabels\na\t2\nb\t3,10\nc\t3,1\n",
        "id|labels",
        [("a", 2.0), ("b", 3.1), ("c", 3.1)],
        "decimal => '.'",
    ),
    ("item;sold\nA;1,200\nB;950\n", "item|sold", [("A", 1.2), ("B", 950.0)], "decimal => ','"),
    ("item;sold\nA;1,25\nB;950\n", "item|sold", [("A", 1.25), ("B", 950.0)], None),
    (
        '"s1"\t"s2"\n"g1"\t1.5\t2.5\n"g2"\t3.5\t4.5\n',
        "Col1|s1|s2",
        [("g1", 1.5, 2.5), ("g2", 3.5, 4.5)],
        None,
    ),
    ('"a" "b"\n"1" "x y" 2\n"2" "z" NA\n', "Col1|a|b", [(1, "x y", 2), (2, "z", None)], None),
    ('"x"\n"1" 1.5\n"2" 2.5\n', "Col1|x", [(1, 1.5), (2, 2.5)], None),
    ("s1\ts2\ng1\t1\t2\ng2\t3\t4\n", "Col1|s1|s2", [("g1", 1, 2), ("g2", 3, 4)], "row names"),
    (
        "img/a.png\tcat\nimg/b.png\tdog\nimg/c.png\tdog\n",
        "Col1|Col2",
        [("img/a.png", "cat"), ("img/b.png", "dog"), ("img/c.png", "dog")],
        "header => true",
    ),
    ("file\tkind\nimg/b.png\tdog\n", "file|kind", [("img/b.png", "dog")], None),
    ("Go.\tVa !\nRun!\tCours !\n", "Go.|Va !", [("Run!", "Cours !")], "header => false"),
    ("v\n1.5\n\n3.5\n", "v", [(1.5,), (3.5,)], "1 blank line, the first at t.txt, line 3"),
    ("v\n1.5\n3.5\n\n", "v", [(1.5,), (3.5,)], None),
    ("# a,b,y\n1.5,2.5,1\n", "a|b|y", [(1.5, 2.5, 1)], None),
    ("# of rooms,price\n3,2.5\n", "# of rooms|price", [(3, 2.5)], None),
    ("# Orders,price\n3,2.5\n", "# Orders|price", [(3, 2.5)], None),
    ("1,5 2,5\n3,5 4,5\n", "Col1|Col2", [(1.5, 2.5), (3.5, 4.5)], "delim => ','"),
    (
        "Contiguous U.S., Mean\nUnits: F\nDate,Value\n1895,50.3\n1896,52\n",
        "Date|Value",
        [(1895, 50.3), (1896, 52.0)],
        "skip => 2",
    ),
    # These only resemble one of the forms above.
    ("#id,kind,x\n1,dog,3.5,\n2,red,8.5,\n", "#id|kind|x", [(1, "dog", 3.5), (2, "red", 8.5)], None),
    (
        'id\tcode\n1\t"if a:\n\tb"\n2\t"if c:\n\t""d"""\n',
        "id|code",
        [(1, "if a:\n\tb"), (2, 'if c:\n\t"d"')],
        "look like whole rows",
    ),
    (
        "1\t12:30\t13:45\n2\t14:10\t15:20\n",
        "Col1|Col2|Col3",
        [(1, "12:30", "13:45"), (2, "14:10", "15:20")],
        None,
    ),
    ("1\t2:1\n2\t0:3\n", "Col1|Col2", [(1, "2:1"), (2, "0:3")], None),
    ("web,fe80::1\nweb,fe80::2\n", "Col1|Col2", [("web", "fe80::1"), ("web", "fe80::2")], "header => true"),
    (
        "[1.5  2  3  4  5]\t0\n[6.5  7  8  9  1]\t1\n",
        "Col1|Col2",
        [("[1.5  2  3  4  5]", 0), ("[6.5  7  8  9  1]", 1)],
        None,
    ),
    ("v\n[1 2 3 4 5 6]\n[2 3 4 5 6 7]\n", "v", [("[1 2 3 4 5 6]",), ("[2 3 4 5 6 7]",)], None),
    ('"Sales"\n"Ann",3\n"Bob",4\n', "Col1|Col2", [("Ann", 3), ("Bob", 4)], "title"),
    ("word n\nthe 1\ncat 2\n[ 3\n", "word|n", [("the", 1), ("cat", 2), ("[", 3)], None),
    ("<table_id>,<n>\n1,2\n", "<table_id>|<n>", [(1, 2)], None),
    ("start time\n16:46\n17:02\n", "start time", [("16:46",), ("17:02",)], None),
]


@pytest.mark.parametrize(("text", "names", "rows", "warning"), FILES, ids=range(len(FILES)))
@pytest.mark.filterwarnings("ignore")
def test_a_file_gives_its_table_and_warns_only_of_a_guess(text, names, rows, warning):
    forms = [text.encode()]
    if not any("\n" in str(cell) for row in rows for cell in row):
        forms += [as_windows_saves_it(text), as_windows_saves_it(text, "utf-16")]
    for form in forms:
        Path("t.txt").write_bytes(form)
        found, warnings = read_with_warnings("SELECT * FROM 't.txt'")
        assert ("|".join(table_of("SELECT * FROM 't.txt'").column_names), found) == (names, rows)
        assert [warning in own for own in warnings] == ([True] if warning else [])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("padding", ["", ",,,"])
def test_the_world_banks_layout(padding):
    write("t.csv", WORLD_BANK.replace('s",\n', f's",{padding}\n').replace('28",\n', f'28",{padding}\n'))
    found = table_of("SELECT * FROM 't.csv'").to_pandas()
    expected = pd.read_csv(io.StringIO(WORLD_BANK), skiprows=4).iloc[:, :5]
    pd.testing.assert_frame_equal(found, expected)


def test_the_name_that_a_numpy_header_had_in_the_first_release_still_finds_its_column():
    write("t.csv", "# a,b\n1,2\n")
    sql = """SELECT tensor("# a" .. b) FROM read_csv('t.csv', types => {'# a': 'DOUBLE'})"""
    assert read_with_warnings(sql) == ([([1.0, 2.0],)], [])


def text_of(row):
    return [f'a {row}" nail', f"it's {row}, or so", f"back\\slash {row}\\", f"two\nlines {row}", f"w{row}"][
        row % 5
    ]


@pytest.mark.parametrize(
    ("style", "options"),
    [
        ({"quotechar": "'"}, ", quote => ''''"),
        ({"quotechar": "~", "quoting": csv.QUOTE_ALL}, ", quote => '~'"),
        ({"escapechar": "\\", "doublequote": False, "quoting": csv.QUOTE_NONNUMERIC}, ""),
        ({"escapechar": "\\", "doublequote": False, "quoting": csv.QUOTE_ALL}, ", escape => '\\'"),
    ],
)
@pytest.mark.parametrize("shuffle", [{}, {"shuffle_blocks": 20_000}])
def test_what_pythons_writer_quotes_comes_back(style, options, shuffle):
    with Path("t.csv").open("w", newline="") as file:
        csv.writer(file, **style).writerows(
            [("id", "text", "x"), *((n, text_of(n), n / 4) for n in range(ROWS))]
        )
    sql = f"SELECT id, text, tensor(x) AS x FROM read_csv('t.csv'{options})"
    batches = list(colfeed.Loader(sql, batch_size=1000, format="arrow", **shuffle))
    found = sorted(tuple(row.values()) for batch in batches for row in batch.to_pylist())
    assert found == [(n, text_of(n), [n / 4]) for n in range(ROWS)]


@pytest.mark.parametrize("delimiter", ["::", " +++$+++ ", "§", "\t\t"])
def test_a_long_delimiter_with_names_and_thousands(delimiter):
    def german(number):
        return f"{number:,.2f}".translate(str.maketrans(",.", ".,"))

    lines = (delimiter.join([f"{n:,}".replace(",", "."), f"a:{n}", german(-n * 1.25)]) for n in range(ROWS))
    Path("t.dat").write_bytes(as_windows_saves_it("\n".join(lines)))
    options = f"delim => '{delimiter}', thousands => '.', names => ['id', 'it''s', 'x']"
    found = table_of(f"SELECT *, tensor(id, x) AS both, _line FROM read_csv('t.dat', {options})")
    expected = pd.DataFrame({"id": range(ROWS), "it's": [f"a:{n}" for n in range(ROWS)]})
    expected["x"] = -expected.id * 1.25
    pd.testing.assert_frame_equal(found.to_pandas().iloc[:, :3], expected)
    assert found["both"].to_pylist() == expected[["id", "x"]].to_numpy().tolist()
    assert found["_line"].to_pylist() == list(range(1, ROWS + 1))


def test_names_replace_a_header_and_never_cost_a_row_in_silence():
    sql = "SELECT * FROM read_csv('t.csv', names => ['a', 'b'])"
    write("t.csv", "x,y\n1,2\n")
    assert read_with_warnings(sql) == ([(1, 2)], [])
    write("t.csv", "cat,red\ndog,blue\n")
    rows, (warning,) = read_with_warnings(sql)
    assert rows == [("cat", "red"), ("dog", "blue")] and "header => true" in warning
    write("t.csv", "bob,x\nann,NA\ncy,z\n")
    assert len(read_with_warnings(sql)[0]) == 3


@pytest.mark.parametrize(("one", "other"), [("x,y", "y,x"), ("# x,y", "# y,x"), ("x,y", "Y,X")])
def test_names_follow_the_header_of_each_file(one, other):
    for part in range(20):
        write(
            f"parts/{part:02}.csv", f"{other}\n{-part},{part}\n" if part % 2 else f"{one}\n{part},{-part}\n"
        )
    found = read_with_warnings("SELECT * FROM read_csv('parts', names => ['a', 'b'])")
    assert found == ([(part, -part) for part in range(20)], [])


def test_files_with_one_header_have_the_same_names_whatever_is_under_it():
    write("parts/1.csv", "# a,b\n1,2\n")
    write("parts/2.csv", "# a,b\n3,x\n")
    assert read_with_warnings("SELECT a FROM 'parts'")[0] == [(1,), (3,)]


def test_a_short_row_does_not_make_a_title_of_the_header():
    write("t.csv", "name,score\nbad\ncy,absent\nbob,1\ndi,2\n")
    with pytest.raises(colfeed.DataError, match="line 2"):
        table_of("SELECT * FROM 't.csv'")


def test_a_first_row_with_the_usual_gaps_is_no_title():
    write("t.csv", "Ann,,\nBob,1,\nCy,2,3\nDi,4,5\nEd,6,\nFay,,\nGus,,\n")
    assert len(read_with_warnings("SELECT * FROM read_csv('t.csv', header => false)")[0]) == 7


@pytest.mark.parametrize("mark", [" ", ","])
def test_the_mark_for_thousands_is_not_taken_for_the_delimiter(mark):
    write("t.csv", f"1{mark}234\n12{mark}000\n")
    assert read_with_warnings(f"SELECT * FROM read_csv('t.csv', thousands => '{mark}')") == (
        [(1234,), (12000,)],
        [],
    )


@pytest.mark.parametrize(
    "spell",
    [
        str,
        lambda v: " ".join(map(str, v)),
        lambda v: ",".join(map(str, v)),
        lambda v: str(np.array(v).reshape(2, 2)),
    ],
)
def test_a_vector_in_a_cell_is_a_tensor(spell):
    vectors = [[n, n + 0.5, -n, 100] for n in range(ROWS // 4)]
    frame = pd.DataFrame({"id": range(len(vectors)), "v": map(spell, vectors)})
    frame.loc[9_000, "v"], vectors[9_000] = None, [7] * 4
    frame.to_csv("t.csv", index=False)
    found = table_of(
        "SELECT tensor(*, fill => 7) AS x, tensor(v, shape => [2, 2], fill => 7) AS y FROM 't.csv'"
    )
    assert found["x"].to_pylist() == [[n, *vector] for n, vector in enumerate(vectors)]
    assert np.array_equal(np.array(found["y"].to_pylist()).reshape(-1, 4), vectors)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["[1, 2]", "[1, 2, 3]"], "line 3, column v: the list has 3 items"),
        (["[1, 2]", "[1, x]"], r"line 3, column v\[2\]: 'x' is not a number"),
        (["[1, 2]", "[1, 2"], "line 3"),
        (["1 200", "2 500"], "thousands => ' '"),
        (["1,5 2,5", "3,5 4,5"], "not a number"),
        (["52,52, 13,40", "48,13, 11,58"], "not a number"),
        (["(5,[2],[1.0])", "(5,[],[])"], "not a number"),
        (["(0, 5]", "(5, 10]"], "not a number"),
    ],
)
def test_a_bad_or_doubtful_vector_is_an_error(cells, message):
    pd.DataFrame({"id": [1, 2], "v": cells}).to_csv("t.csv", index=False)
    with pytest.raises(colfeed.DataError, match=message):
        table_of("SELECT tensor(v) FROM 't.csv'")


def test_a_guess_that_many_files_share_is_one_warning():
    for part in range(20):
        write(f"parts/{part:02}.csv", f"A title\nid,x\n{part},1\n")
    rows, warnings = read_with_warnings("SELECT id FROM 'parts'")
    assert (rows, len(warnings)) == ([(part,) for part in range(20)], 1)


def test_each_of_sparks_files_has_its_own_quoting():
    for part in range(20):
        write(
            f"parts/{part:02}.csv",
            "id,text\n" + (f'{part},"5\\" nail"\n' if part % 5 == 4 else f"{part},nail\n"),
        )
    expected = [(part, '5" nail' if part % 5 == 4 else "nail") for part in range(20)]
    assert read_with_warnings("SELECT * FROM 'parts'") == (expected, [])
