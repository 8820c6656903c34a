//! `mode: diff` finds the changes of sources without a log, and loses none when something goes wrong.

mod model;
mod sites;

use std::fs::File;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde_json::json;

use crate::lab::{Lab, Ran};

/// The failpoints of a diff, at each of which [`sites`] crashes an agent.
pub(crate) const FAILPOINTS: &str = "diff.keeping diff.kept diff.sealed diff.releasing";

/// Where `rowferry run` keeps the copies of the step `read`.
const COPIES: &str = ".rowferry/jobs/job/diff/job/read";

fn copies(lab: &Lab) -> Vec<PathBuf> {
    lab.files_in(COPIES).iter().map(|name| lab.path(COPIES).join(name)).collect()
}

/// Counts the rows that the step `read` has sent, over all its tables.
fn sent(ran: &Ran) -> u64 {
    let receipt = ran.json();
    let tables = receipt["steps"].as_array().unwrap().iter().filter(|step| step["name"] == "read");
    tables.map(|table| table["written"].as_u64().unwrap()).sum()
}

#[track_caller]
fn assert_note(ran: &Ran, words: &str) {
    let notes = ran.step("read")["notes"].to_string();
    assert!(notes.contains(words), "expected `{words}` in {notes}");
}

/// Returns the changes that the last run has added to an audit trail.
fn last_changes(lab: &Lab, ran: &Ran, trail: &str, columns: &str) -> String {
    let run = ran.run_id();
    let rows = format!("SELECT _op, {columns} FROM {trail} WHERE _position = '{run}' ORDER BY _seq");
    lab.target.sql(&rows).replace('\n', " ")
}

#[test]
fn an_sqlite_file_is_followed_through_changes_a_lost_copy_and_new_columns() {
    let lab = Lab::new();
    lab.declare("till: { url: 'sqlite://till.db' }");
    let till = |sql: &str| lab.sqlite("till.db").execute_batch(sql).unwrap();
    till(
        "CREATE TABLE shelf (id INTEGER PRIMARY KEY, name TEXT);
        CREATE TABLE item (id INTEGER PRIMARY KEY, shelf INTEGER, code TEXT, tag);
        INSERT INTO shelf VALUES (1, 'top'), (2, 'low');
        INSERT INTO item VALUES (1, 1, 'a', 1), (2, 1, 'b', 'x'), (3, 2, 'c', 2.5), (4, 1, 'd', NULL)",
    );
    lab.target.sql(
        "CREATE TABLE shelf (id bigint PRIMARY KEY, name text UNIQUE);
        CREATE TABLE item (id bigint PRIMARY KEY, shelf bigint REFERENCES shelf, code text UNIQUE, tag text)",
    );
    let job = |tables: &str, more: &str| {
        format!(
            "- {{ transfer: read, from: till, tables: [{tables}], mode: diff }}
- {{ load: copy, to: target, type: apply, drift: add {more} }}
- {{ load: history, to: target, table: '{{table}}_history', type: scd, drift: add {more} }}
- {{ load: trail, to: target, table: '{{table}}_trail', type: insert, drift: add }}"
        )
    };
    let run = || lab.run(&job("'*'", ""));
    let items = || lab.target.sql("SELECT id, shelf, code FROM item ORDER BY id").replace('\n', " ");
    assert_eq!(sent(&run().succeeded()), 6);
    assert_eq!(sent(&run().succeeded()), 0);
    assert_eq!(lab.path(COPIES).metadata().unwrap().permissions().mode() & 0o777, 0o700);

    // Two rows swap a unique value, a child moves to a new parent, and a number becomes a text.
    till(
        "UPDATE item SET code = iif(id = 1, 'b', 'a'), tag = iif(id = 1, '1', tag) WHERE id < 3;
        INSERT INTO shelf VALUES (3, 'low'); UPDATE item SET shelf = 3 WHERE id = 3; DELETE FROM shelf WHERE id = 2;
        UPDATE item SET id = 5 WHERE id = 4",
    );
    let plan = lab.cli(&["plan", "job.yaml"]).succeeded().stdout;
    assert!(plan.contains("diff"), "{plan}");
    let preview = lab.cli(&["preview", "job.yaml", "read", "--table", "shelf"]).succeeded().stdout;
    assert!(preview.contains("DL") && !preview.contains("top"), "{preview}");
    let repair = lab.cli(&["verify", "job.yaml", "copy", "--repair"]);
    assert!(repair.stdout.contains("run the job first"), "{repair:?}");
    let changed = run().succeeded();
    assert_eq!(
        last_changes(&lab, &changed, "item_trail", "id, shelf, code"),
        "DL|4|1|d UB|1|1|a UP|1|1|b UB|2|1|b UP|2|1|a UB|3|2|c UP|3|3|c PT|5|1|d"
    );
    assert_eq!(items(), "1|1|b 2|1|a 3|3|c 5|1|d");
    assert_eq!(
        lab.target.sql("SELECT count(*), count(*) FILTER (WHERE is_current) FROM item_history"),
        "8|4"
    );
    till("UPDATE item SET tag = 1 WHERE id = 1");
    assert_eq!(sent(&run().succeeded()), 2);

    // The target is repaired while the source stands still.
    lab.target.sql("DELETE FROM item WHERE id = 2");
    lab.cli(&["verify", "job.yaml", "copy", "--repair"]).succeeded();
    assert_eq!(items(), "1|1|b 2|1|a 3|3|c 5|1|d");
    let positions = lab.cli(&["positions", "job.yaml", "--json"]).succeeded().json();
    assert_eq!([&positions[1]["table"], &positions[1]["cursor"]], ["shelf", "diff"]);
    assert_eq!(positions[1]["position"], changed.run_id());

    // A row that is deleted while the copies are damaged does not stay in the target.
    for copy in copies(&lab) {
        let mut bytes = std::fs::read(&copy).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        std::fs::write(copy, bytes).unwrap();
    }
    till("DELETE FROM item WHERE id = 5");
    assert_note(&run().succeeded(), "table `item`: all rows are sent again, since the agent's copy");
    assert_eq!(items(), "1|1|b 2|1|a 3|3|c");

    // New columns and a reset each concern only their own table.
    till("ALTER TABLE shelf ADD width INTEGER DEFAULT 80");
    let widened = run().succeeded();
    assert_note(&widened, "table `shelf`: all rows are sent again, since the columns have changed");
    assert_eq!(sent(&widened), 2);
    assert_eq!(lab.target.sql("SELECT sum(width) FROM shelf"), "160");
    lab.cli(&["reset", "job.yaml", "read", "--to", "5"]).failed(2, &["a diff has no value"]);
    lab.cli(&["reset", "job.yaml", "read", "--table", "item"]).succeeded();
    assert_eq!(sent(&run().succeeded()), 3);

    // Neither an empty table nor a missing one empties the target by accident, even without a copy.
    till("DELETE FROM item");
    run().failed(1, &["the source has no rows", "allow_empty"]);
    std::fs::remove_dir_all(lab.path(COPIES)).unwrap();
    run().failed(1, &["the source has no rows", "allow_empty"]);
    assert_eq!(items(), "1|1|b 2|1|a 3|3|c");
    lab.run(&job("'*'", ", allow_empty: true")).succeeded();
    assert_eq!(items(), "");
    till("DROP TABLE item");
    run().failed(1, &["table `item` has gone"]);
    for _ in 0..2 {
        lab.run(&job("'*', '!item'", "")).succeeded();
    }
    assert_eq!(copies(&lab).len(), 1);
}

#[test]
fn bad_rows_and_unfinished_files_delete_nothing() {
    let lab = Lab::new();
    let write = |name: &str, rows: &str| {
        let path = format!("files/{name}.csv");
        lab.write(&path, format!("id,n\n{}\n", rows.replace(' ', "\n")));
        let long_ago = SystemTime::now() - Duration::from_hours(2);
        File::open(lab.path(&path)).unwrap().set_modified(long_ago).unwrap();
    };
    let job = "- transfer: read
  from: files
  files: '*.csv'
  mode: diff
  key: [id]
  types: { id: bigint, n: bigint }
  rename: { id: code }
  min_age: 1h
  on_error: { reject: 5 }
  output: { add: { was: bigint } }
  script: if I.n == 13 and S.op ~= 'DL' then return ERROR end; if S.op == 'UP' then O.was = B.n end
- { load: t, to: target, type: apply }";
    let run = || lab.run(job);
    let rows = || lab.target.sql("SELECT code, n FROM t ORDER BY code").replace('\n', " ");
    lab.run(&job.replace("  key: [id]\n", "")).failed(2, &["a diff needs a `key`"]);
    write("a", "1,1 2,2 3,3 4,4");
    write("b", "9,9");
    run().succeeded();

    // The key of a bad row is known, so only the other missing row is deleted. The script refuses two changes.
    write("a", "1,x 3,13 4,40 5,13");
    for _ in 0..2 {
        assert_eq!(run().succeeded().step("read")["rejected"], 3);
        assert_eq!(rows(), "1|1 3|3 4|40 9|9");
    }
    assert_eq!(lab.target.sql("SELECT was FROM t WHERE code = 4"), "4");
    let mended = lab.run(&job.replace("== 13", "== 14")).succeeded();
    assert_eq!(sent(&mended), 3);
    assert_eq!(rows(), "1|1 3|13 4|40 5|13 9|9");

    // A line without a key that can be read may be any row.
    for bad_line in ["3,1,1", "x,1", ",1"] {
        write("a", &format!("1,1 4,41 5,13 {bad_line}"));
        assert_note(&run().succeeded(), "the delete of 1 missing row waits");
        assert_eq!(rows(), "1|1 3|13 4|41 5|13 9|9");
    }
    std::fs::rename(lab.path(COPIES), lab.path("aside")).unwrap();
    run().failed(1, &["must be sent whole", "rejected rows"]);
    std::fs::rename(lab.path("aside"), lab.path(COPIES)).unwrap();

    write("a", "1,1 4,41 5,13 9,8");
    run().failed(1, &["rows 4 and 5 have the same key (`code`)"]);

    // The rows of a file that is still being written stay.
    write("a", "1,2 4,41 5,13");
    lab.write("files/b.csv", "id,n\n");
    assert_note(&run().succeeded(), "the delete of 2 missing rows waits");
    assert_eq!(rows(), "1|2 3|13 4|41 5|13 9|9");
    write("b", "9,9");
    run().succeeded();
    assert_eq!(rows(), "1|2 4|41 5|13 9|9");

    for name in ["a", "b"] {
        std::fs::remove_file(lab.path(&format!("files/{name}.csv"))).unwrap();
    }
    lab.run(&job.replace("type: apply", "type: apply, allow_empty: true")).failed(1, &["no such file"]);
    assert_eq!(rows(), "1|2 4|41 5|13 9|9");
}

#[test]
fn an_update_whose_before_image_was_rejected_is_tried_again_unless_its_new_row_was_sent() {
    let lab = Lab::new();
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1), (2, 1)");
    let run = |bad: &str| {
        lab.run(&format!(
            "- transfer: read
  from: source
  table: t
  mode: diff
  on_error: {{ reject: 5 }}
  script: if I.n == {bad} then return ERROR end; if I.n == 0 then return SKIP end
- {{ load: t, to: target, type: apply }}"
        ))
        .succeeded()
    };
    run("9");
    lab.source.sql("UPDATE t SET n = 0 WHERE id = 1; UPDATE t SET n = 2 WHERE id = 2");
    assert_eq!(run("1").step("read")["rejected"], 2);
    assert_eq!(lab.target.sql("SELECT id, n FROM t ORDER BY id"), "1|1\n2|2");

    lab.source.sql("UPDATE t SET n = 1 WHERE id = 2");
    run("9");
    assert_eq!(lab.target.sql("SELECT id, n FROM t"), "2|1");
}

#[test]
fn two_keys_that_become_one_stop_the_load_although_they_come_in_different_runs() {
    for (source_type, target_type, first, second, script) in [
        ("numeric", "numeric", "1.0", "1.00", ""),
        ("text", "text", "bob", "Bob", ", script: 'O.k = lower(I.k)'"),
        ("text", "char(5)", "bob", "bob ", ""),
        ("text", "int", "2", "2.0", ""),
    ] {
        let lab = Lab::new();
        lab.source
            .sql(&format!("CREATE TABLE t (k {source_type}, n int); INSERT INTO t VALUES ('{first}', 1)"));
        lab.target.sql(&format!("CREATE TABLE t (k {target_type} PRIMARY KEY, n int)"));
        let job = format!(
            "- {{ transfer: read, from: source, table: t, mode: diff, key: [k]{script} }}
- {{ load: t, to: target, type: apply }}"
        );
        lab.run(&job).succeeded();
        lab.source.sql("UPDATE t SET n = 2");
        lab.run(&job).succeeded();
        lab.source.sql(&format!("INSERT INTO t VALUES ('{second}', 3)"));
        lab.run(&job).failed(1, &["two rows of the source have the same key"]);
        assert_eq!(lab.target.sql("SELECT n FROM t"), "2", "{second}");
    }
}

#[test]
fn a_file_that_is_being_rewritten_in_place_deletes_no_rows() {
    let lab = Lab::new();
    let job = "- { transfer: read, from: files, files: t.csv, mode: diff, key: [id], retries: 0 }
- { load: t, to: target, type: apply }";
    lab.write("files/t.csv", "id,n\n1,1\n2,2\n3,3\n");
    lab.run(job).succeeded();

    // The writer has paused at the end of a line whenever the agent looks, and is never done.
    let is_over = std::sync::atomic::AtomicBool::new(false);
    lab.write("files/t.csv", "id,n\n1,1\n");
    let file = File::open(lab.path("files/t.csv")).unwrap();
    let ran = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(std::sync::atomic::Ordering::Relaxed) {
                file.set_modified(SystemTime::now()).unwrap();
                std::thread::sleep(Duration::from_millis(700));
            }
        });
        let ran = lab.run(job);
        is_over.store(true, std::sync::atomic::Ordering::Relaxed);
        ran
    });
    ran.failed(1, &["t.csv"]);
    assert_eq!(lab.target.sql("SELECT count(*) FROM t"), "3");
}

#[test]
fn a_before_image_never_shows_what_is_masked_by_now() {
    let lab = Lab::new();
    let url = lab.source.url();
    lab.source.sql(
        "CREATE TABLE people (id int PRIMARY KEY, email text, card text);
        INSERT INTO people VALUES (1, 'ada@example.com', '4111')",
    );
    let job = "- { transfer: read, from: site, table: people, mode: diff }
- { load: trail, to: target, type: insert }";
    lab.declare(&format!("site: {{ url: '{url}', deny_columns: [people.card] }}"));
    lab.run(job).succeeded();
    lab.source.sql("UPDATE people SET card = '5500'");
    assert_eq!(sent(&lab.run(job).succeeded()), 0);

    lab.declare(&format!(
        "site: {{ url: '{url}', deny_columns: [people.card], mask: {{ people.email: redact }} }}"
    ));
    let masked = lab.run(job).succeeded();
    assert_note(&masked, "the masks have changed");
    assert_eq!(last_changes(&lab, &masked, "trail", "id, email"), "PT|1|NULL");
}

/// Puts `bytes` in the place of the only copy, as if the last run had written them.
fn replace_copy(lab: &Lab, bytes: &[u8]) {
    let [copy] = &copies(lab)[..] else { panic!("not one copy") };
    let hashes =
        [blake3::hash(&std::fs::read(copy).unwrap()), blake3::hash(bytes)].map(|hash| hash.to_string());
    std::fs::write(copy, bytes).unwrap();
    let state = lab.sqlite(".rowferry/jobs/job/state.db");
    state.execute("UPDATE positions SET record = replace(record, ?1, ?2)", hashes).unwrap();
}

/// `diff-samples/` has a copy of these rows for each version of the format. None is ever changed. To add one, name it
/// in ROWFERRY_NEW_DIFF_SAMPLE and run this test.
#[test]
fn a_stored_copy_opens_and_a_newer_one_is_refused() {
    const ROWS: &str =
        "shop,id,price,day\nb,-1,1.50,2026-01-31\nB,2,,\nb,10,0.00,1999-12-31\né,3,7.25,2000-01-01\n";
    let job = "- transfer: read
  from: program
  mode: diff
  key: [shop, id]
  types: { shop: text, id: bigint, price: 'numeric(9,2)', day: date }
- { load: trail, to: target, type: insert }";
    let lab_after_a_run = |rows: &str| {
        let lab = Lab::new();
        lab.declare("program: { command: [/bin/cat, rows.csv], format: csv }");
        lab.write("rows.csv", rows);
        lab.run(job).succeeded();
        lab
    };
    let samples = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/diff-samples"));
    if let Some(name) = std::env::var_os("ROWFERRY_NEW_DIFF_SAMPLE") {
        let lab = lab_after_a_run(ROWS);
        std::fs::copy(&copies(&lab)[0], samples.join(name)).unwrap();
    }
    let samples: Vec<_> = samples.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!samples.is_empty());
    for sample in samples {
        let lab = lab_after_a_run("shop,id,price,day\nother,1,1.00,2020-01-01\n");
        replace_copy(&lab, format!("{}\n", json!({ "version": 1000 })).as_bytes());
        lab.run(job).failed(1, &["newer rowferry"]);
        replace_copy(&lab, &std::fs::read(sample).unwrap());
        lab.write("rows.csv", ROWS.replace("b,-1,1.50,2026-01-31\n", "").replace("7.25", "8.00"));
        assert_eq!(
            last_changes(&lab, &lab.run(job).succeeded(), "trail", "shop, id, price, day"),
            "DL|b|-1|1.50|2026-01-31 UB|é|3|7.25|2000-01-01 UP|é|3|8.00|2000-01-01"
        );
    }
}
