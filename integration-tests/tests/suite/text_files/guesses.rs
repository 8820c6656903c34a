//! A guess that would change a value needs evidence from the file.

use super::{copy, csv};
use crate::lab::Lab;

#[track_caller]
fn refused(lab: &Lab, text: &str, words: &[&str]) {
    lab.write("in.csv", text);
    copy(lab, "in.csv", &[]).failed(1, words);
}

#[test]
fn a_comma_is_a_decimal_one_only_if_the_file_shows_it() {
    let lab = Lab::new();
    let sizes = "id,sizes\n1,2\n2,\"2,4\"\n3,\"2,10\"\n";
    let read = csv(&lab, sizes, &[]);
    assert_eq!(read.text, "id|sizes / 1|'2' / 2|'2,4' / 3|'2,10'");
    assert!(
        read.notes.contains("`sizes` stays text") && read.notes.contains("--option decimal="),
        "{}",
        read.notes
    );
    for way in ["decimal=,", "--types=sizes=numeric"] {
        assert_eq!(csv(&lab, sizes, &[way]).text, "id|sizes / 1|2 / 2|2.4 / 3|2.10");
    }
    for (text, expected) in [
        ("a;b\nx;2,4\n", "a|b / 'x'|2.4"),
        ("a\tb\n7,05\t2,4\n", "a|b / 7.05|2.4"),
        ("a,b\n\"1.234,5\",\"2,4\"\n", "a|b / 1234.5|2.4"),
        ("a\tb\nx\t36,38\n", "a|b / 'x'|'36,38'"),
        ("a;b\n9.99;2,4\n", "a|b / 9.99|'2,4'"),
    ] {
        assert_eq!(csv(&lab, text, &[]).text, expected);
    }
}

#[test]
fn a_stated_decimal_comma_is_no_delimiter() {
    let lab = Lab::new();
    assert_eq!(csv(&lab, "price\n1,5\n2\n3,5\n", &["decimal=,"]).text, "price / 1.5 / 2 / 3.5");
    assert_eq!(csv(&lab, "a,b\n1,\"2,5\"\n", &["decimal=,"]).text, "a|b / 1|2.5");
    let bare = ["decimal=,", "header=false"];
    assert_eq!(csv(&lab, "1,5;2,5\n", &bare).text, "column_1|column_2 / 1.5|2.5");
    lab.write("in.csv", "1,5\n2,5\n");
    copy(&lab, "in.csv", &bare).failed(1, &["could be decimal ones", "--option delimiter=\";\""]);
    assert_eq!(csv(&lab, "1,5\n2,5\n", &[bare[0], bare[1], "delimiter=;"]).text, "column_1 / 1.5 / 2.5");
}

#[test]
fn text_that_looks_like_numbers_gets_a_note_whose_advice_works() {
    let lab = Lab::new();
    let text = "a,b,c,d,e,f,zip\n1e5,(7.10),7-,$5,1 200,１２.５,01067\n2,3,4,\"-$1,234.50\",7,1,10115\n";
    let read = csv(&lab, text, &[]);
    assert_eq!(
        read.text,
        "a|b|c|d|e|f|zip / '1e5'|'(7.10)'|'7-'|'$5'|'1 200'|'１２.５'|'01067' / '2'|'3'|'4'|'-$1,234.50'|'7'|'1'|'10115'"
    );
    assert_eq!(read.notes.matches("make it numeric with --types").count(), 6, "{}", read.notes);
    assert!(!read.notes.contains("zip"));
    let types = ["a", "b", "c", "d", "e", "f"].map(|name| format!("--types={name}=numeric(9,2)"));
    assert_eq!(
        csv(&lab, text, &types.each_ref().map(String::as_str)).text,
        "a|b|c|d|e|f|zip / 100000.00|-7.10|-7.00|5.00|1200.00|12.50|'01067' / 2.00|3.00|4.00|-1234.50|7.00|1.00|'10115'"
    );
    assert!(csv(&lab, "rate\n5%\n7.5 %\n", &[]).notes.contains("end in %"));
}

#[test]
fn a_file_that_quotes_every_field_has_nulls_in_its_typed_columns() {
    let lab = Lab::new();
    let text = "'id','n','day','v'\n'1','','',''\n'2','1,5','31.01.2024','a'\n".replace('\'', "\"");
    let read = csv(&lab, &text, &[]);
    assert_eq!(read.text, "id|n|day|v / 1|''|''|'' / 2|'1,5'|'31.01.2024'|'a'");
    assert_eq!(read.notes.matches("to read that as NULL").count(), 2, "{}", read.notes);
    let typed = csv(&lab, &text, &["--types=n=numeric", "--types=day=date", "--types=v=text"]);
    assert_eq!(typed.text, "id|n|day|v / 1|null|null|'' / 2|1.5|'2024-01-31'|'a'");
}

#[test]
fn a_first_line_of_values_is_not_taken_for_names() {
    let lab = Lab::new();
    let text = "1,2024-01-05,5.50\n2,2024-01-06,7.25\n";
    for text in [
        text,
        "1,2024-01-05,5.50\n",
        "Ann,1985\nBob,1990\n",
        "01067,Dresden\n10115,Berlin\n",
        "1,,5\n2,x,6\n",
        "1,2024-01-05,N/A\n2,2024-01-06,5.5\n",
        "Ann,Rome\nBob,Oslo\nCy,Rome\nDi,Rome\n",
        "ann@example.org\nbob@example.org\n",
        "AB-12,nail\nXY-34,bolt\nAB-56,rod\n",
    ] {
        refused(&lab, text, &["line 1", "--option header=false", "to true"]);
    }
    assert_eq!(
        csv(&lab, text, &["header=false"]).text,
        "column_1|column_2|column_3 / 1|'2024-01-05'|5.50 / 2|'2024-01-06'|7.25"
    );
    assert_eq!(csv(&lab, text, &["header=true"]).text, "1|2024-01-05|5.50 / 2|'2024-01-06'|7.25");
    for (text, expected) in [
        ("land,2023,2024\nPeru,5,6\n", "land|2023|2024 / 'Peru'|5|6"),
        ("item,2024-01-01\nnails,5\n", "item|2024-01-01 / 'nails'|5"),
        ("id,1,2\n7,5,6\n", "id|1|2 / 7|5|6"),
        ("name,type\nname,text\nage,int\n", "name|type / 'name'|'text' / 'age'|'int'"),
        ("id,name\n1,name\n2,name\n", "id|name / 1|'name' / 2|'name'"),
        ("line1\n12 High St\n7 Low Rd\n", "line1 / '12 High St' / '7 Low Rd'"),
    ] {
        assert_eq!(csv(&lab, text, &[]).text, expected);
    }

    // Nothing in a file of plain words can confirm its header, so the receipt says what was taken.
    let words = "Ann,Rome\nBob,Oslo\n";
    assert!(csv(&lab, words, &[]).notes.contains("--option header=false if it is a row"));
    let read = csv(&lab, words, &["header=false"]);
    assert_eq!([read.text, read.notes], ["column_1|column_2 / 'Ann'|'Rome' / 'Bob'|'Oslo'", "[]"]);
    assert_eq!(csv(&lab, "name,n\nAnn,1\n", &[]).notes, "[]");
}

#[test]
fn a_last_row_that_sums_the_others_is_not_loaded_unasked() {
    let lab = Lab::new();
    for text in [
        "k;n\na;1\nb;2\nErgebnis;3\n",
        "k,l,n\na,x,1\nb,y,2\n,,3\n",
        "id,n\n1,1\n2,2\nJumlah,3\n",
        "k;n;m\na;1.200;0,10\nb;35;0,25\nViso;1.235;0,35\n",
        "k,n\na,$5\nb,$7\nAll,$12\n",
        "k,n\na,100.33\nb,250.33\n,350.67\n",
        "k,share\na,40%\nb,60%\nAll,100%\n",
        "k;share\na;33,3 %\nb;66,6 %\n;100,0 %\n",
    ] {
        refused(&lab, text, &["line 4", "--option skip_last_rows=1", "0 to keep"]);
        assert_eq!(csv(&lab, text, &["skip_last_rows=1", "decimal=."]).text.matches(" / ").count(), 2);
        assert_eq!(csv(&lab, text, &["skip_last_rows=0", "decimal=."]).text.matches(" / ").count(), 3);
    }
    let long: String = (1..=100).map(|n| format!("item {n},{n}\n")).collect();
    refused(&lab, &format!("k,n\n{long}everything,5050\n"), &["line 102", "total"]);
    refused(&lab, "k,n,mean\na,51,4\nb,77,6\nc,9,5\nAll,137,5\n", &["line 5", "total"]);
    refused(&lab, "k,n\na,5\nb,n/a\nc,7\n,12\n", &["line 5", "total"]);
    refused(&lab, "k,n\na,5\nb,7\nTotal,12\nAverage,6\n", &["line 4", "--option skip_last_rows=2"]);

    let footnote = "k,n\na,5\nb,7\nAll,12\n\nSource: the shop\n";
    refused(&lab, footnote, &["line 4", "--option skip_last_rows=2", "to 1 to leave out only"]);
    assert_eq!(csv(&lab, footnote, &["skip_last_rows=2"]).text, "k|n / 'a'|5 / 'b'|7");
    let kept = csv(&lab, footnote, &["skip_last_rows=1"]);
    assert_eq!(kept.text, "k|n / 'a'|5 / 'b'|7 / 'All'|12");
    assert!(kept.notes.contains("line 4 looks like a total"));
}

#[test]
fn a_last_row_that_happens_to_be_the_sum_is_data() {
    let lab = Lab::new();
    for text in [
        "id\n1\n2\n3\n",
        "id,name\n1,a\n2,b\n3,\n",
        "name,n,price\nAnn,1,1.10\nBob,2,2.20\nCharlotte,3,3.30\n",
        "name,n\na,20\nb,30\nc,50\n",
        "id,n\n1,5\n2,7\n3,12\n",
        "day,n\n2024-01-01,5\n2024-01-02,7\n2024-01-03,12\n",
        "name,n,m\na,5,1\nb,7,1\nc,12,1\n",
        "name,n\na,0\nb,0\n,0\n",
        "task,done\na,20%\nb,30%\nc,100%\n",
        "code,id,amount\na,1,10\nb,2,25\n,3,70\n",
        "k,n\na,100.33\nb,250.33\n,350.70\n",
    ] {
        assert_eq!(csv(&lab, text, &[]).text.matches(" / ").count(), 3, "{text}");
    }
}

#[test]
fn files_that_were_joined_are_noticed() {
    let lab = Lab::new();
    for second in ["\u{feff}id,v\n", "\u{feff}\"id\",\"v\"\n", "\u{feff}v,id\n", "ID,V\n"] {
        refused(
            &lab,
            &format!("\u{feff}id,v\n1,a\n{second}2,b\n"),
            &["line 3", "header", "--option header_rows=1"],
        );
    }
    assert_eq!(csv(&lab, "v\na\n\u{feff}b\n", &["header_rows=1"]).text, "v / 'a' / '\u{feff}b'");
    lab.cli(&["copy", "out.jsonl", "own.csv"]).succeeded();
    assert_eq!(csv(&lab, &lab.read("own.csv"), &[]).text, "v / 'a' / '\u{feff}b'");
}

#[test]
fn a_stray_quote_does_not_swallow_rows_and_a_cell_may_have_lines() {
    let lab = Lab::new();
    let stray = "id,item,n\n1,\"pipe,5\n2,nail,6\n3,rod 7\",8\n";
    let odd_value = "id,item,zip\n1,\"pipe,10115\n2,nail,SW1\n3,bolt,20095\n4,rod 7\",80331\n";
    let short_row = "id,item,n\n1,\"pipe,5\n2,nail\n3,bolt,2\n4,rod 7\",8\n";
    for text in [
        stray,
        odd_value,
        short_row,
        "id,v\r\n1,\"a\r\n2,b\"\r\n",
        "name,city\nAnn,\"Rome\nBob,Oslo\nCy,Bern\"\n",
    ] {
        refused(&lab, text, &["line 2", "a quote opens here", "--option multiline=true"]);
    }
    assert_eq!(csv(&lab, stray, &["multiline=true"]).text, r"id|item|n / 1|'pipe,5\n2,nail,6\n3,rod 7'|8");
    for (text, expected) in [
        ("id,v\n1,\"Main St 1\nBerlin,DE\"\n", r"id|v / 1|'Main St 1\nBerlin,DE'"),
        ("name,v\nAnn,\"Hello\nwell, bye\"\n", r"name|v / 'Ann'|'Hello\nwell, bye'"),
        ("v\n\"a\nb\"\n", r"v / 'a\nb'"),
    ] {
        assert_eq!(csv(&lab, text, &[]).text, expected);
    }
    copy(&lab, "in.csv", &["multiline=false"]).failed(1, &["line 2", "line break"]);
}

#[test]
fn a_repeated_name_gets_a_number() {
    let lab = Lab::new();
    let read = csv(&lab, "a,a,a_2,a\n1,2,3,4\n", &[]);
    assert_eq!(read.text, "a|a_3|a_2|a_4 / 1|2|3|4");
    assert!(read.notes.contains("named column 2 `a_3`"));
}
