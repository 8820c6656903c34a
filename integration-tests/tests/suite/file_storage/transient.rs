//! An attempt that outlives its run leaves the transient files of later runs alone.

use std::fs::File;

use crate::lab::{Lab, eventually};

/// The run stays open for as long as the table `gate` is locked.
fn job(target: &str) -> String {
    format!(
        "- {{ transfer: read, from: source, table: t }}
- {{ load: passing, agent: ship, to: files, {target}, type: insert, transient: true }}
- {{ transfer: back, from: target, table: gate, after: [passing] }}"
    )
}

fn lab() -> Lab {
    let lab = Lab::fleet(&["ship"]);
    lab.source.sql("CREATE TABLE t AS SELECT 1 AS id");
    lab.target.sql("CREATE TABLE gate (id int)");
    lab
}

/// Starts a run, and holds its removal of `out/passing.csv` at the folder's lock, after it has found the file.
fn hold_removal(lab: &Lab) -> (String, File) {
    let gate = lab.target.lock("gate");
    let run = lab.start(&job("file: out/passing.csv"));
    lab.await_step(&run, "passing", |step| step["state"] == "succeeded");
    let lock = File::open(lab.path("files/out")).unwrap();
    lock.lock().unwrap();
    drop(gate);

    lab.await_waiting_for_lock("ship", &lab.path("files/out"));
    (run, lock)
}

#[test]
fn a_late_removal_leaves_a_file_or_folder_whose_ledger_names_a_later_run() {
    let lab = lab();
    for (target, ledger) in [
        ("file: passing.parquet", "files/passing.parquet"),
        ("file: passing/, format: csv", "files/passing/_manifests/0000000001.json"),
    ] {
        let gate = lab.target.lock("gate");
        let run = lab.start(&job(target));
        lab.await_step(&run, "passing", |step| step["state"] == "succeeded");

        // The target becomes what a later run would have made while this one's removal was on its way.
        let mut bytes = std::fs::read(lab.path(ledger)).unwrap();
        let key = b"\"batch\":";
        let at = bytes.windows(key.len()).rposition(|window| window == key).unwrap();
        bytes[at + key.len()] = b'9';
        lab.write(ledger, bytes);
        let before = lab.files_in("files");
        drop(gate);
        lab.watch(&run).succeeded();
        assert_eq!(lab.files_in("files"), before);
    }
}

#[test]
fn a_late_removal_leaves_a_text_file_that_was_made_after_it_had_looked() {
    let lab = lab();
    let (run, lock) = hold_removal(&lab);
    lab.write("later.csv", "id\n2\n");
    std::fs::rename(lab.path("later.csv"), lab.path("files/out/passing.csv")).unwrap();
    drop(lock);
    lab.watch(&run).succeeded();
    assert_eq!(lab.read("files/out/passing.csv"), "id\n2\n");
}

#[test]
fn a_text_file_is_removed_only_when_the_coordinator_has_confirmed_the_lease() {
    let mut lab = lab();
    let (run, lock) = hold_removal(&lab);
    lab.kill("hub");
    lock.unlock().unwrap();
    eventually("the removal to take the lock", || {
        lock.try_lock().and_then(|()| lock.unlock().map_err(std::fs::TryLockError::Error)).err()
    });
    assert_eq!(lab.files_in("files"), ["passing.csv"]);

    lab.start_coordinator();
    lab.watch(&run).succeeded();
    assert!(lab.files_in("files").is_empty());
}
