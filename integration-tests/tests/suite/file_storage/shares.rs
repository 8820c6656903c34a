//! Commits on a share that keeps each host's locks apart, and has no files without names.

use std::fs::File;
use std::process::{Command, Stdio};

use crate::lab::{CRASHED, Lab, binary, eventually, python};

/// Each target with the flags that it needs.
const TARGETS: [&[&str]; 2] = [&["files/t.parquet"], &["files/t/", "--to-option", "format=csv"]];

/// Inserts one row, on a host of its own.
fn insert(lab: &Lab, id: u32, target: &[&str]) -> Command {
    let source = format!("{id}.csv");
    lab.write(&source, format!("id\n{id}\n"));
    let mut command = python();
    command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/share.py")).arg(binary());
    command.args(["copy", &source, "--type", "insert"]).args(target);
    command.current_dir(lab.path("")).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn ids(lab: &Lab, target: &str) -> Vec<u32> {
    lab.cli(&["copy", target, "back.csv", "--type", "replace"]).succeeded();
    let mut ids: Vec<u32> = lab.read("back.csv").lines().skip(1).map(|id| id.parse().unwrap()).collect();
    ids.sort_unstable();
    ids
}

fn drafts(lab: &Lab) -> Vec<String> {
    lab.files_in("files").into_iter().filter(|name| name.starts_with('.')).collect()
}

#[test]
fn a_load_that_hangs_before_its_rename_cannot_overwrite_another_hosts_rows() {
    let lab = Lab::fleet(&["ship"]);
    lab.write("files/in.csv", "id\n2\n");
    let loads = [("file: t.parquet", "files"), ("file: t/, format: csv", "files/t/_manifests")];
    for (target, (file, folder)) in TARGETS.into_iter().zip(loads) {
        Lab::finish(insert(&lab, 1, target).spawn().unwrap()).succeeded();
        let folder = lab.path(folder);
        let lock = File::open(&folder).unwrap();
        lock.lock().unwrap();
        let run = lab.start(&format!(
            "- {{ transfer: read, from: files, files: in.csv }}\n- {{ load: out, agent: ship, to: files, {file}, type: insert }}"
        ));
        if folder.ends_with("_manifests") {
            // The lock on the manifests is all that remains once the new part is in place.
            let parts = || lab.files_in("files/t").iter().filter(|name| name.starts_with("part-")).count();
            eventually("the agent's part", || (parts() == 2 && drafts(&lab).is_empty()).then_some(()));
        } else {
            lab.await_waiting_for_lock("ship", &folder);
        }

        // With the coordinator stopped, the agent gets as far as asking whether it may commit.
        lab.signal("hub", "STOP");
        drop(lock);
        eventually("the agent's draft", || drafts(&lab).pop());
        let other = Lab::finish(insert(&lab, 3, target).spawn().unwrap());
        lab.signal("hub", "CONT");
        other.succeeded();
        assert_eq!(lab.watch(&run).succeeded().step("out")["attempts"], 2);
        assert_eq!(ids(&lab, target[0]), [1, 2, 3]);
        assert!(drafts(&lab).is_empty());
    }
}

#[test]
fn of_several_hosts_each_gets_its_row_in_or_hears_of_the_conflict() {
    let lab = Lab::new();
    for target in TARGETS {
        Lab::finish(insert(&lab, 0, target).spawn().unwrap()).succeeded();
        let hosts: Vec<_> = (1..=6).map(|id| (id, insert(&lab, id, target).spawn().unwrap())).collect();
        let mut loaded = vec![0];
        for (id, host) in hosts {
            match Lab::finish(host) {
                ran if ran.status == Some(0) => loaded.push(id),
                ran => drop(ran.failed(1, &["another writer"])),
            }
        }
        assert_eq!(ids(&lab, target[0]), loaded);
        assert!(drafts(&lab).is_empty());
    }
}

#[test]
fn the_next_load_removes_the_draft_of_a_killed_one() {
    let lab = Lab::new();
    for target in TARGETS {
        let killed = insert(&lab, 1, target).env("ROWFERRY_FAILPOINT", "file.written").spawn().unwrap();
        assert_eq!(Lab::finish(killed).status, CRASHED);
        assert_eq!(drafts(&lab).len(), 1);
        Lab::finish(insert(&lab, 2, target).spawn().unwrap()).succeeded();
        assert!(drafts(&lab).is_empty());
        assert_eq!(ids(&lab, target[0]), [2]);
    }
}
