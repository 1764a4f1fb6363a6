//! A table as people save it reads like the clean one.

use proptest::prelude::*;

use crate::support::{Folder, assert_has, numbers, seeded};

const CLEAN: &str = "id | name | v\n1 | ann | 1.5\n2 | bob | -20.25";

#[test]
fn dialects_are_found_without_options() {
    for content in [
        "id;name;v\n1;ann;1.5\n2;bob;-20.25\n",
        "id;name;v\r\n1;ann;1,5\r\n2;bob;-20,25\r\n",
        "id\tname\tv\n1\tann\t1,5\n2\tbob\t-20,25\n",
        "id|name|v\r1|ann|1.5\n2|bob|-20.25\r\n",
        "id  name     v\n 1  ann    1.5\n 2  bob -20.25  \n",
        "id, name, v\n1, \"ann\", 1.5\n2, bob , \"-20.25\"\n",
        " id , name , v \n 1 , ann , 1.5 \n 2 , bob , -20.25 \n",
        "\"id\",\"name\",\"v\"\n\"1\",\"ann\",\"1.5\"\n\"2\",\"bob\",\" -20.25 \"\n",
        "sep=;\nid;name;v\n1;ann;1.5\n2;bob;-20.25\n",
        "id,name,v,,\n1,ann,1.5,,\n2,bob,-20.25,,\n,,,,\n",
        "id,name,v,\n1,ann,1.5\n2,bob,-20.25\n   \n",
        "Sales report\n\nid,name,v\n1,ann,1.5\n2,bob,-20.25\n",
        "Sales report,,\n,,\nid,name,v\n1,ann,1.5\n2,bob,-20.25\n",
        "Report, first quarter\nExported by the shop\nid;name;v\n1;ann;1.5\n2;bob;-20.25\n",
        "# made by a tool\n# on a day, in May, 2024\nid,name,v\n1,ann,1.5\n2,bob,-20.25\n",
    ] {
        assert_eq!(Folder::with(content).text("SELECT * FROM t"), CLEAN, "{content:?}");
    }
}

#[test]
fn headers_that_are_numbers() {
    for (content, names) in [
        ("0,1,2\n0.5,1.5,2.5\n", "0 | 1 | 2"),
        (",0,1\n0,7,8\n1,9,3\n", "Col1 | 0 | 1"),
        ("0,1,2\n5,ann,2.5\n6,bob,1.5\n", "0 | 1 | 2"),
        ("country,2019,2020\nChad,1.5,2\nPeru,3.5,4\n", "country | 2019 | 2020"),
        ("2019,2020,2021\n10,20,30\n11,21,31\n", "2019 | 2020 | 2021"),
        ("1,2,3\n4,5,6\n", "Col1 | Col2 | Col3"),
        ("2019,5\n2020,6\n2021,7\n", "Col1 | Col2"),
        ("25,Private,1.5\n38,State,2.5\n", "Col1 | Col2 | Col3"),
        ("2024-01-01,up\n2024-01-02,down\n", "Col1 | Col2"),
        ("name\nAnn Lee\nBob Ray\n", "name"),
        ("a,b\n", "a | b"),
        ("0,1,2,label\n1.5,2.5,.1,a\n3.5,4.5,.1,b\n", "0 | 1 | 2 | label"),
        (",0\n0,1.5\n1,2.5\n", "Col1 | 0"),
        (",name\n0,ann\n1,bob\n", "Col1 | name"),
        ("sample,400,410,420\nA,1.5,2.5,0.1\nB,3.5,4.5,0.2\n", "sample | 400 | 410 | 420"),
        ("Al,NY,\nBo,LA,4\n", "Col1 | Col2 | Col3"),
        ("NA\n1.5\n2.5\n", "Col1"),
        ("cat,red\ndog,blue\nfox,red\n", "Col1 | Col2"),
        ("id,tags\n1,3;7\n2,4;9\n", "id | tags"),
        ("file,box\na.jpg,10 20 30\nb.jpg,11 21 31 41\n", "file | box"),
    ] {
        assert_eq!(Folder::with(content).text("SELECT * FROM t").lines().next(), Some(names), "{content:?}");
    }
}

#[test]
fn an_ambiguous_file_gets_the_option_that_settles_it() {
    for (content, parts) in [
        ("x\n1,5\n2,25\n", ["decimal => ','", "skip => 1"]),
        ("7,oops,3,5\n1,2,3,4\n5,6,7,8\n", ["line 1", "header => false"]),
        ("x\ty\n1,234\t1\n2,500\t2\n", ["line 2, column x", "decimal => ','"]),
        ("x;y\n1.234;1,5\n", ["line 2, column x", "decimal => '.'"]),
        ("x,y\n\"1,5\",1\n", ["line 2, column x", "decimal => ','"]),
    ] {
        assert_has(Folder::with(content).error("SELECT tensor(*) FROM t"), &parts);
    }
    assert_eq!(
        Folder::with("x\n1,5\n2,25\n").text("SELECT * FROM read_csv(t, decimal => ',')"),
        "x\n1.5\n2.25"
    );
    let quoted = Folder::with("\"1,5\",\"2,5\"\n\"3,25\",\"1,5\"\n");
    assert_eq!(quoted.text("SELECT Col1 FROM read_csv(t, decimal => ',')"), "Col1\n1.5\n3.25");
}

#[test]
fn one_late_cell_in_the_first_megabyte_settles_the_decimal_mark() {
    let file = |delimiter: &str, late: &str| {
        let ambiguous = format!("1,234{delimiter}2,345\n").repeat(20_000);
        Folder::with(format!("a{delimiter}b\n{ambiguous}1,234{delimiter}{late}\n"))
    };
    assert_has(file(";", "0.500").error("SELECT tensor(a) FROM t"), &["line 2, column a", "decimal => ','"]);
    assert_eq!(file("\t", "2,5").text("SELECT max(a) AS a, max(b) AS b FROM t"), "a | b\n1.234 | 2.5");
}

#[test]
fn a_quote_is_never_the_delimiter() {
    let folder = Folder::with(format!("sep=\"\n{}", "\"\"\n".repeat(20)));
    assert_eq!(folder.text("SELECT count(*) AS n FROM t"), "n\n20");
}

#[test]
fn a_guess_that_could_be_wrong_is_a_warning() {
    for (content, option) in [
        ("0,1,2\n3,4,5\n", "header => false"),
        ("Al,NY,\nBo,LA,4\n", "header => true"),
        ("city,v\nOslo,1\nLima,2\nTotal,3\n", "Total in front as data, the first at t.csv, line 4"),
        ("Title\na,b\n1,2\n", "skip => 1"),
        ("1,1|2|3\n2,4|5|6\n", "delim => ','"),
        ("a;b\n1.234;5\n800;7\n", "groups thousands"),
    ] {
        let folder = Folder::with(content);
        folder.text("SELECT * FROM t");
        assert_has(folder.warnings().concat(), &[option]);
    }
}

#[test]
fn a_last_column_that_starts_empty_is_kept() {
    assert_eq!(Folder::with("1,2,\n".repeat(300) + "1,2,3\n").text("SELECT sum(Col3) AS s FROM t"), "s\n3");
}

#[test]
fn a_header_with_too_few_names_is_not_taken_for_a_title() {
    assert_has(
        Folder::with("a,b\nr1,1,2\nr2,3,4\n").error("SELECT * FROM t"),
        &["line 1", "2 names, but the rows have 3 cells", "skip => 1"],
    );
}

#[test]
fn encodings() {
    let text = "\u{feff}name,v\nZoë,1\n";
    let little: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let big: Vec<u8> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
    for content in [text.as_bytes(), &little, &big] {
        assert_eq!(Folder::with(content).text("SELECT * FROM t"), "name | v\nZoë | 1");
    }
    assert_has(Folder::with(&little[2..]).error("SELECT * FROM t"), &["is not UTF-8", "encoding =>"]);
    let folder = Folder::with(b"name,v\nZo\xeb,1\n");
    assert_has(folder.error("SELECT * FROM t"), &["line 2, column name", "is not UTF-8", "encoding =>"]);
    assert_eq!(folder.text("SELECT * FROM read_csv(t, encoding => 'windows-1252')"), "name | v\nZoë | 1");
}

#[test]
fn a_quote_that_is_never_closed_is_an_error() {
    assert_has(Folder::with("a,b\n1,x\n2,\"y\n3,z\n").error("SELECT a FROM t"), &["line 3", "never closed"]);
    assert_has(
        Folder::with("a,b\n1,\"x\n2,y\n3,\"z\"\n").error("SELECT a FROM t"),
        &["line 2, column b", "line 4"],
    );
    assert_eq!(Folder::with("a,b\n1,5\" pipe\n2,y\n").text("SELECT b FROM t"), "b\n5\" pipe\ny");
}

#[derive(Clone, Debug)]
struct Style {
    delimiter: &'static str,
    line_ends: Vec<&'static str>,
    preamble: &'static str,
    quote_all: bool,
    trailing_separator: bool,
    last_line_end: bool,
    decimal_comma: bool,
}

fn styles() -> impl Strategy<Value = Style> {
    use prop::sample::select;
    let delimiters = select(vec![",", ";", "\t", "|", ", ", "   "]);
    let line_ends = prop::collection::vec(select(vec!["\n", "\r\n", "\r", "\n\n"]), 1..3);
    let preambles = select(vec!["", "\u{feff}", "\n", "Results\n\n"]);
    (delimiters, line_ends, preambles, any::<[bool; 4]>()).prop_map(
        |(delimiter, line_ends, preamble, flags)| Style {
            delimiter,
            line_ends,
            preamble,
            quote_all: flags[0],
            trailing_separator: flags[1],
            last_line_end: flags[2],
            decimal_comma: flags[3] && delimiter == ";",
        },
    )
}

type Row = (String, Vec<Option<f32>>);

fn tables() -> impl Strategy<Value = Vec<Row>> {
    let value =
        prop_oneof![(-99_999..99_999).prop_map(|cents| cents as f32 / 100.0), -1e9f32..1e9, Just(7.0)];
    (3..14usize).prop_flat_map(move |width| {
        let row = (
            "[k-m]([k-mé ,;|\t\"\n]{0,9}[k-m])?",
            prop::collection::vec(prop::option::weighted(0.9, value.clone()), width),
        );
        prop::collection::vec(row, 3..40)
    })
}

fn save(table: &[Row], style: &Style) -> String {
    let cell = |text: String| match style.quote_all
        || text.contains([' ', ';', '|', '\t', '"', '\n'])
        || text.contains(',') && style.delimiter != ";"
    {
        true => format!("\"{}\"", text.replace('"', "\"\"")),
        false => text,
    };
    let number = |value: &Option<f32>| match value {
        Some(value) => format!("{value:?}").replace('.', if style.decimal_comma { "," } else { "." }),
        None => if style.delimiter == "   " { "NA" } else { "" }.to_owned(),
    };
    let header =
        ["name".to_owned()].into_iter().chain((0..table[0].1.len()).map(|at| format!("v{at}"))).collect();
    let rows = table
        .iter()
        .map(|(name, values)| [name.clone()].into_iter().chain(values.iter().map(number)).collect());
    let mut text = style.preamble.to_owned();
    for (cells, end) in [header].into_iter().chain(rows).zip(style.line_ends.iter().cycle()) {
        text += &Vec::into_iter(cells).map(cell).collect::<Vec<_>>().join(style.delimiter);
        text += if style.trailing_separator { style.delimiter } else { "" };
        text += end;
    }
    if style.last_line_end { text } else { text.trim_end_matches(['\r', '\n']).to_owned() }
}

proptest! {
    #![proptest_config(seeded(300))]

    /// The parser's own tests vary the chunk size. Here the batch size moves the cuts.
    #[test]
    fn random_tables_in_random_dialects_read_back(table in tables(), style in styles(), batch_size in 1..9usize) {
        let folder = Folder::with(save(&table, &style));
        let query = folder.sql("SELECT name, tensor(* EXCLUDE (name), fill => 0.125) FROM t").unwrap();
        let batches: Vec<_> = query.loader().batch_size(batch_size).build_arrow().unwrap().epoch().collect::<Result<_, _>>().unwrap();
        let names: Vec<String> = batches.iter().flat_map(|batch| crate::support::rows(&[batch.project(&[0]).unwrap()])).collect();
        let values: Vec<f64> = batches.iter().flat_map(|batch| numbers(batch.column(1))).collect();
        prop_assert_eq!(names, table.iter().map(|row| row.0.clone()).collect::<Vec<_>>());
        let expected = table.iter().flat_map(|row| &row.1).map(|value| f64::from(value.unwrap_or(0.125)));
        prop_assert_eq!(values, expected.collect::<Vec<_>>());
    }
}
