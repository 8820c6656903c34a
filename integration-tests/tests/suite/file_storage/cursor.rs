//! `cursor: files` brings each row once, whatever becomes of its file.

use std::fs::File;
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use serde_json::json;

use crate::lab::{Lab, Ran, eventually};

/// A job that follows `files/*` into the table `t`.
struct Follower {
    lab: Lab,
    transfer: String,
    load: &'static str,
}

impl Follower {
    fn new(format: &str) -> Self {
        Self { lab: Lab::new(), transfer: format!("format: {format}"), load: "type: insert" }
    }

    fn run(&self) -> Ran {
        let Self { lab, transfer, load } = self;
        lab.run(&format!(
            "- {{ transfer: read, from: files, files: '*', cursor: files, {transfer} }}\n- {{ load: t, to: target, {load} }}"
        ))
    }

    /// Runs the job, and gives all rows of the target.
    #[track_caller]
    fn rows(&self) -> String {
        self.run().succeeded();
        self.lab.target.sql("SELECT id, v FROM t ORDER BY 1, 2").replace('\n', " ")
    }

    /// Writes a file that was finished a while ago.
    fn put(&self, name: &str, content: impl AsRef<[u8]>) {
        self.lab.write(&format!("files/{name}"), content);
        self.touch(name);
    }

    fn touch(&self, name: &str) {
        let file = File::open(self.lab.path(&format!("files/{name}"))).unwrap();
        file.set_modified(SystemTime::now() - Duration::from_mins(5)).unwrap();
    }

    fn remove(&self, name: &str) {
        std::fs::remove_file(self.lab.path("files").join(name)).unwrap();
    }

    fn rename(&self, from: &str, to: &str) {
        std::fs::rename(self.lab.path("files").join(from), self.lab.path("files").join(to)).unwrap();
    }
}

#[test]
fn half_a_line_is_not_taken_and_a_touch_brings_nothing() {
    let job = Follower::new("csv");
    job.lab.write("files/a.csv", "id,v\n1,5\n2,12");
    let read = job.run().succeeded().step("read");
    assert_eq!(
        json!([read["read"], read["notes"]]),
        json!([0, ["left 1 file for a later run, as still being written"]])
    );
    job.lab.write("files/a.csv", "id,v\n1,5\n2,12345\n3,7\n");
    assert_eq!(job.rows(), "1|5 2|12345 3|7");
    job.touch("a.csv");
    assert_eq!(job.rows(), "1|5 2|12345 3|7");

    // A file that has long been without its last line break is whole, until it shows otherwise.
    job.put("b.csv", "id,v\n4,12");
    assert_eq!(job.rows(), "1|5 2|12345 3|7 4|12");
    job.put("b.csv", "id,v\n4,12\n5,12");
    assert_eq!(job.rows(), "1|5 2|12345 3|7 4|12 5|12");
    job.put("b.csv", "id,v\n4,12\n5,12345\n");
    job.run().failed(1, &["`b.csv` has changed in rows that were read"]);
}

#[test]
fn a_file_that_grows_or_is_cut_short_waits_while_the_others_are_read() {
    let job = Follower::new("jsonl");
    job.put("done", r#"{"id":1,"v":1}"#);
    job.lab.write("files/cut", "{\"id\":2,\"v\":2}\n{\"id\":3,");
    job.lab.write("files/packed.gz", [0x1f, 0x8b, 8, 0]);
    job.lab.write("files/empty", "");
    let mut log = File::create(job.lab.path("files/log")).unwrap();
    let has_ended = AtomicBool::new(false);
    let ran = std::thread::scope(|scope| {
        scope.spawn(|| {
            eventually("the run's end", || {
                log.write_all(b"{\"id\":4,\"v\":4}\n").unwrap();
                has_ended.load(Ordering::Relaxed).then_some(())
            });
        });
        let ran = job.run();
        has_ended.store(true, Ordering::Relaxed);
        ran
    });
    assert_eq!(
        ran.succeeded().step("read")["notes"],
        json!(["left 3 files for a later run, as still being written"])
    );
    assert_eq!(job.lab.target.sql("TABLE t"), "1|1");
}

#[test]
fn a_log_may_be_renamed_compressed_and_rotated() {
    let job = Follower::new("csv");
    job.put("log", "id,v\n1,a\n");
    assert_eq!(job.rows(), "1|a");

    // It gets one more row before it is renamed, and the new log starts with the same id.
    job.put("log", "id,v\n1,a\n2,b\n");
    job.rename("log", "log.1");
    job.put("log", "id,v\n1,c\n");
    assert_eq!(job.rows(), "1|a 1|c 2|b");

    // The old log is compressed under a new name. The present one is copied, and then emptied.
    job.lab.python(
        "import gzip, os
with gzip.open('files/log.2.gz', 'wb') as file: file.write(open('files/log.1', 'rb').read())
os.remove('files/log.1')",
    );
    job.touch("log.2.gz");
    job.put("log.1", "id,v\n1,c\n3,d\n");
    job.put("log", "");
    assert_eq!(job.rows(), "1|a 1|c 2|b 3|d");
    job.put("log", "id,v\n1,e\n");
    assert_eq!(job.rows(), "1|a 1|c 1|e 2|b 3|d");

    // A file may leave, and come back under another name.
    job.rename("log.1", "../away");
    job.run().succeeded();
    job.rename("../away", "back");
    assert_eq!(job.rows(), "1|a 1|c 1|e 2|b 3|d");
}

#[test]
fn equal_rows_in_a_second_file_are_new_unless_it_is_a_copy_with_the_same_time() {
    let job = Follower::new("csv");
    job.put("monday", "id,v\n1,a\n");
    job.run().succeeded();
    job.put("tuesday", "id,v\n1,a\n");
    job.lab.python("import shutil; shutil.copy2('files/monday', 'files/backup')");
    assert_eq!(job.rows(), "1|a 1|a");
}

#[test]
fn equal_rows_in_files_of_the_same_second_are_new() {
    let job = Follower::new("csv");
    for shop in ["north", "south"] {
        job.put(shop, "id,v\n3,c\n");
        let file = File::open(job.lab.path("files").join(shop)).unwrap();
        file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(1_700_000_000)).unwrap();
        job.run().succeeded();
    }
    assert_eq!(job.rows(), "3|c 3|c");
}

#[test]
fn an_edit_is_noticed_after_a_rename_and_when_it_adds_a_column() {
    for (name, edited, cause) in [
        ("b", "id,v\n1,a\n1,x\n", "has changed in rows that were read"),
        ("a", "id,v,w\n1,a,7\n1,b,8\n", "has other columns than when it was read"),
    ] {
        let job = Follower::new("csv");
        job.put("a", "id,v\n1,a\n1,b\n");
        job.run().succeeded();
        job.rename("a", name);
        job.put(name, edited);
        job.run().failed(1, &[&format!("`{name}` {cause}")]);
    }
}

#[test]
fn a_file_that_is_saved_in_another_way_is_no_new_delivery() {
    let dated = "id,v\n2024-01-05,1.50\n2024-01-05,2.25\n";
    for (format, first, second, cause) in [
        ("csv", "id,v\n1,a\n1,b\n", "v,id\na,1\nb,1\n", "has changed in rows"),
        ("csv, options: { header: false }", "1,a\n1,b\n", "a,1\nb,1\n", "has changed in rows"),
        ("csv", dated, "id,v\n1/5/24,1.5\n1/5/24,2.25\n", "has changed in rows"),
        ("csv", dated, "id,v\n05.01.2024 00:00,1.5\n05.01.2024 00:00,2.3\n", "has changed in rows"),
        ("csv", "id,v\n1,a\n1,b\n", "w,id,v\n7,1,a\n8,1,b\n", "has other columns"),
        ("jsonl", "{\"v\":1}\n{\"v\":1}\n", "{\"w\":5,\"v\":1}\n{\"w\":6,\"v\":1}\n", "has other columns"),
        ("jsonl", "{\"id\":1,\"v\":\"a\"}\n", "{ \"v\": \"a\", \"id\": 1 }\n", "has changed in rows"),
    ] {
        let job = Follower::new(format);
        job.put("a", first);
        job.run().succeeded();
        job.put("a", second);
        job.run().failed(1, &[&format!("`a` {cause}")]);
    }
}

#[test]
fn a_new_file_with_most_rows_of_one_that_has_gone_stops_and_the_advice_works() {
    let job = Follower::new("csv");
    job.put("monday", "id,v\n1,a\n2,b\n3,c\n");
    job.run().succeeded();
    job.put("edited", "id,v\n1,x\n2,b\n3,c\n4,d\n");
    job.remove("monday");
    job.run().failed(1, &["`edited` has most rows of `monday`", "move it away and run again"]);
    job.remove("edited");
    job.run().succeeded();
    job.put("tuesday", "id,v\n4,d\n5,e\n6,f\n");
    assert_eq!(job.rows(), "1|a 2|b 3|c 4|d 5|e 6|f");

    // The next delivery has the same ids, and one row happens to be the same.
    job.put("wednesday", "id,v\n4,d\n5,y\n6,z\n");
    job.remove("tuesday");
    assert_eq!(job.rows(), "1|a 2|b 3|c 4|d 4|d 5|e 5|y 6|f 6|z");
}

#[test]
fn a_rewrite_that_keeps_the_size_and_the_time_is_seen() {
    let job = Follower::new("csv, options: { reused_names: true }");
    let deliver = |content: &str| {
        job.lab.write("files/a", content);
        let file = File::open(job.lab.path("files/a")).unwrap();
        file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(1_700_000_000)).unwrap();
    };
    for (content, rows) in [("id,v\n1,a\n", "1|a"), ("id,v\n1,a\n", "1|a"), ("id,v\n2,b\n", "1|a 2|b")] {
        deliver(content);
        assert_eq!(job.rows(), rows);
    }
    deliver("id,v\n2,c\n");
    job.run().failed(1, &["`a` has changed in rows that were read"]);
}

#[test]
fn only_the_added_rows_arrive_in_every_format() {
    const WRITE: &str = "
import fastavro, json, openpyxl, os, pyarrow, pyarrow.parquet
os.mkdir('made')
for count in 2, 3:
    rows = [{'id': id, 'v': f'line\\n{id}'} for id in range(count)]
    name = f'made/{count}.'
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), name + 'parquet')
    fields = [{'name': 'id', 'type': 'long'}, {'name': 'v', 'type': 'string'}]
    with open(name + 'avro', 'wb') as file: fastavro.writer(file, {'type': 'record', 'name': 'r', 'fields': fields}, rows)
    with open(name + 'jsonl', 'w') as file: file.write('\\n'.join(map(json.dumps, rows)))
    with open(name + 'csv', 'w', encoding='utf-16') as file: file.write('id,v\\n' + ''.join('%(id)d,\"%(v)s\"\\n' % row for row in rows))
    book = openpyxl.Workbook()
    for row in [['id', 'v'], *(list(row.values()) for row in rows)]: book.active.append(row)
    book.save(name + 'xlsx')
";
    let maker = Lab::new();
    maker.python(WRITE);
    for format in ["parquet", "avro", "jsonl", "csv", "xlsx"] {
        let job = Follower::new(format);
        for count in [2, 3] {
            job.put("a", std::fs::read(maker.path(&format!("made/{count}.{format}"))).unwrap());
            job.run().succeeded();
        }
        assert_eq!(
            job.lab.target.sql("SELECT id, right(v, 1) FROM t ORDER BY 1"),
            "0|0\n1|1\n2|2",
            "{format}"
        );
    }
}

#[test]
fn a_bad_row_is_rejected_once_although_its_file_grows() {
    for (format, first, more) in [
        ("csv", "id,v\n1,a\nbad\n2,b\n", "worse\n3,c\n"),
        ("jsonl", "{\"id\":1,\"v\":\"a\"}\nbad\n{\"id\":2,\"v\":\"b\"}\n", "worse\n{\"id\":3,\"v\":\"c\"}\n"),
    ] {
        let job = Follower::new(&format!("{format}, on_error: {{ reject: 1 }}"));
        for content in [first.to_owned(), format!("{first}{more}")] {
            job.put("a", content);
            assert_eq!(job.run().succeeded().step("read")["rejected"], 1, "{format}");
        }
        assert_eq!(job.rows(), "1|a 2|b 3|c");
    }
}

#[test]
fn changed_rows_stop_an_insert_and_are_read_again_for_a_load_that_matches_keys() {
    let mut job = Follower::new("csv");
    job.put("a", "id,v\n1,a\n2,b\n");
    job.run().succeeded();
    // A file that shares nothing with the last one may be that file with every row corrected.
    job.put("a", "id,v\n3,c\n");
    job.run().failed(1, &["`a` has other rows", "`reused_names`", "`upsert`"]);
    job.transfer.push_str(", options: { reused_names: true }");
    assert_eq!(job.rows(), "1|a 2|b 3|c");

    job.put("a", "id,v\n3,x\n4,d\n");
    job.run().failed(1, &["`a` has changed in rows that were read", "rowferry reset"]);
    job.put("a", "id,v\n3,c\n");
    assert_eq!(job.rows(), "1|a 2|b 3|c", "the file is as it was read");
    job.lab.target.sql("TRUNCATE t");
    job.lab.cli(&["reset", "job.yaml"]).succeeded();
    assert_eq!(job.rows(), "3|c");

    job.put("a", "id,v\n3,x\n4,d\n");
    job.run().failed(1, &["has changed"]);
    job.load = "type: upsert, key: [id]";
    assert_eq!(job.rows(), "3|x 4|d");
    job.put("a", "id,v\n3,y\n4,d\n");
    assert_eq!(job.rows(), "3|y 4|d");
}

/// `first_position` has the state and the target of a job that has read `a.csv` and `b.csv`, as the first
/// release wrote them.
#[test]
fn a_position_that_has_only_marks_goes_on_and_learns_the_rows_of_its_files() {
    let lab = Lab::new();
    lab.declare("out: { url: 'sqlite://out.db', writable: true }");
    lab.python(&format!(
        "import os, shutil
shutil.copytree('{}/tests/suite/file_storage/first_position', '.rowferry/jobs/job')
shutil.move('.rowferry/jobs/job/out.db', '.')
for id, name in enumerate(['files/a.csv', 'files/b.csv', 'files/c.csv'], 1):
    with open(name, 'w') as file: file.write(f'id\\n{{id}}\\n')
    os.utime(name, (1700000000, 1700000000))",
        env!("CARGO_MANIFEST_DIR")
    ));
    let rows = || {
        lab.run("- { transfer: read, from: files, files: '*.csv', cursor: files }\n- { load: t, to: out, type: insert }")
            .succeeded();
        lab.sqlite("out.db")
            .query_row("SELECT group_concat(id) FROM t", [], |row| row.get::<_, String>(0))
            .unwrap()
    };
    assert_eq!(rows(), "1,2,3");
    lab.write("files/a.csv", "id\n1\n4\n");
    lab.write("files/b.csv", "id\n2\n");
    assert_eq!(rows(), "1,2,3,4");
}

#[test]
fn a_short_file_that_keeps_any_of_its_rows_is_no_new_delivery() {
    let follower = Follower::new("csv");
    follower.put("a.csv", "id,v\n1,a\n2,b\n3,c\n4,d\n5,e\n6,f\n7,g\n");
    follower.run().succeeded();
    follower.put("a.csv", "id,v\n5,e\n6,f\n8,h\n");
    follower.run().failed(1, &["`a.csv`", "reset"]);
}
