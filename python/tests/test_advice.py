"""The fixes that messages show are run here, as a user would paste them."""

import re

import colfeed
import pandas as pd
import pytest
from support import read_with_warnings, write

LATE = 200_000
OPTION = re.compile(r"\b(\w+) => (\{.*?\}|\[.*?\]|'(?:[^']|'')*'|\w+)")


def message_of(sql):
    """The error, or else the only warning."""
    try:
        (warning,) = read_with_warnings(sql)[1]
    except colfeed.Error as error:
        return str(error)
    return warning


def fixes_in(message):
    """The options that each piece of advice has, as they stand in the message."""
    pieces = re.split(r"\. (?=[A-Z])|,? or (?=[a-z])", message)
    fixes = [", ".join(found.group() for found in OPTION.finditer(piece)) for piece in pieces]
    return [fix for fix in fixes if fix]


# The text, what is selected, and the last row that each fix in the message gives.
CASES = [
    ("x,y\n0.5,'-1'\n0.25,'1'\n", "tensor(x, y)", [([0.25, 1.0],)]),
    ("x,y\n0.5,'a, b'\n0.25,c\n0.5,'d, e'\n".replace("x,y\n", "x,y\n1,z\n1,w\n"), "y", [("d, e",), ("c",)]),
    ("it's,b,c\nt,no,1\nf,yes,2\n", "tensor(*)", [([0.0, 1.0, 2.0],)]),
    ("a;b\nx;-1.419,06\n", "tensor(b) * 100", [([-141906.0],)]),
    ('a,b\nx,"1,200"\n', "tensor(b, dtype => 'float64')", [([1.2],), ([1200.0],)]),
    ('a,b\nx,"1,200,300.5"\n', "tensor(b)", [([1200300.5],)]),
    ("a,b\nx,1'200\n", "tensor(b)", [([1200.0],)]),
    ("a,b\nx,1\u202f200\n", "tensor(b)", [([1200.0],)]),
    ("a,b\n1,2\n3,4\n5,don't\n", "tensor(a, b, fill => 0)", [([5.0, 0.0],), ([3.0, 4.0],)]),
    ("item;sold\nA;950\nB;1,200\n", "sold", [(1200,), (1.2,)]),
    ("item;sold\nA;950\nB;1.200\n", "sold", [(1200,), (1.2,)]),
    ("id\tlabels\na\t2\nb\t3,10\n", "labels", [("3,10",), (3.1,)]),
    ("1~10~5\n2~20~3\n", "*", [(2, 20, 3)]),
    ("1 2 3\t0\n4 5 6\t1\n", "*", [(4, 5, 6, 1)]),
    ("# a b y\n1 2 3\n4 5 7\n", "*", [(4, 5, 7), (4, 5, 7)]),
    ("a,b\nr1,1,2\nr2,3,4\n", "*", [("r2", 3, 4), ("r2", 3, 4)]),
    ("a,b\n1,2\n# the end\n", "*", [(1, 2), (1, 2)]),
    ('a,b\n1,x\n2,"y\n3,z\n', "*", [(3, "z")]),
    ('a,b\n1,"Up" is good\n', "b", [('"Up" is good',), ('"Up" is good',)]),
    ("a,b\n" + "1,plain\n" * LATE + '2,"a 5\\" nail"\n', "b", [('a 5" nail',)]),
    ("a,b\n" + "1,plain\n" * LATE + '2,"5\\""\n', "b", [('5"',)]),
    ("a\tb\n" + "1\tplain\n" * LATE + '2\t"so\n3\tends"\n', "b", [('ends"',), ("so\n3\tends",)]),
    ("a\tb\n" + "1\tplain\n" * LATE + '"Up\t"Up\n', "b", [('"Up',), ("plain",)]),
    ("a,b\n1,2\n".encode("utf-16le").decode(), "*", [(1, 2)]),
    ('it\'s,b\n"0117",01\n"117",1\n', 'vocab("it\'s"), vocab(b)', [(1, 1)]),
    ("code,b\n" + "117,1\n" * LATE + "0117,1\n", "code, hash_bucket(code, 1)", [("0117", 0)]),
    ("code,b\n117,1\n0117,1\n", "code, split(code, all => 1)", [("0117", "all")]),
    ("a,b\n" + "x,y\n" * LATE + "NA,NA\n", "vocab(a, b)", [([1, 1],)]),
    ("a,b\nx,1\nNA,2\n", "vocab(a)", [(1,)]),
    ("it's,b\n99999999999999999999,1\n", '"it\'s"', [(1e20,)]),
]


@pytest.mark.parametrize(("text", "selected", "last_rows"), CASES, ids=range(len(CASES)))
def test_each_option_that_is_advised_settles_the_file(text, selected, last_rows):
    write("t.csv", text)
    message = message_of(f"SELECT {selected} FROM 't.csv'")
    found = []
    for fix in fixes_in(message):
        rows, warnings = read_with_warnings(f"SELECT {selected} FROM read_csv('t.csv', {fix})")
        assert message not in warnings or "names" in fix
        found.append(rows[-1])
    assert found == last_rows, message


@pytest.mark.parametrize(
    ("cell", "value"), [('"$1,200.50"', 1200.5), ("12.5%", 12.5), ("€3.25", 3.25), ("-£4", -4.0)]
)
def test_the_expression_that_is_advised_gives_the_number(cell, value):
    write("t.csv", f"id,the price\n1,{cell}\n")
    (expression,) = re.findall(
        r"CAST\(.* AS DOUBLE\)", message_of("""SELECT tensor("the price") FROM 't.csv'""")
    )
    assert read_with_warnings(f"SELECT tensor({expression}) FROM 't.csv'") == ([([value],)], [])


def test_the_advice_for_vectors_that_parquet_holds_as_text():
    pd.DataFrame({"the vector": ["[0.5, 1.5]", "[2, 3]"]}).to_parquet("t.parquet")
    (expression,) = re.findall(
        r"concat\(.*?\)", message_of("""SELECT tensor("the vector") FROM 't.parquet'""")
    )
    assert read_with_warnings(f"SELECT tensor({expression}) FROM 't.parquet'") == (
        [([0.5, 1.5],), ([2, 3],)],
        [],
    )


@pytest.mark.parametrize(
    "condition",
    [
        "a JOIN 't.csv' b USING (code)",
        "a, 't.csv' b WHERE a.code = b.code",
        "WHERE code IN (SELECT code FROM 't.csv')",
    ],
)
def test_a_join_on_padded_codes_is_warned_of(condition):
    write("t.csv", "code,x\n0117,1\n117,2\n")
    assert "types => {'code': 'VARCHAR'}" in message_of(f"SELECT count(*) FROM 't.csv' {condition}")


@pytest.mark.parametrize("selected", ["code + 1, kind", "vocab(nullif(kind, 'NA'))", "vocab(quoted)"])
def test_a_column_that_is_no_doubtful_key_is_not_warned_of(selected):
    write("t.csv", 'code,kind,quoted\n0117,NA,"NA"\n117,x,"y"\n')
    assert read_with_warnings(f"SELECT {selected} FROM 't.csv'")[1] == []


@pytest.mark.parametrize(
    ("cell", "tail"), [("12%", ""), ("-1.419;06", ""), ("31/01/2024", "ORDER BY c0, c1, c2")]
)
def test_one_cause_in_many_columns_is_one_warning(cell, tail):
    write(
        "t.csv",
        ",".join(f"c{n}" for n in range(40)) + "\n" + ",".join([f'"{cell.replace(";", ",")}"'] * 40) + "\n",
    )
    assert "The same goes for c1" in message_of(f"SELECT * FROM 't.csv' {tail}")
