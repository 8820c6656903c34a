//! What a broken link or a killed process costs a transfer.

use crate::lab::{CRASHED, Lab, Proxy, Targets, Trap, eventually};

/// About 13 MB that do not compress, so several segments.
const BIG: &str = "CREATE TABLE t AS SELECT n AS id, (SELECT string_agg(sha512(int4send(n * 16 + m)), '') FROM generate_series(0, 15) m) AS body
    FROM generate_series(1, 13000) n";
const BIG_JOB: &str =
    "- { transfer: read, agent: ship, from: source, table: t }\n- { load: t, to: target, type: insert }";
const DIGEST: &str = "SELECT count(*), md5(string_agg(id || md5(body), '' ORDER BY id)) FROM t";

/// The link of agent `ship` has stalled near the end.
fn stalled_upload() -> (Lab, Proxy, String) {
    let mut lab = Lab::fleet(&[]);
    lab.source.sql(BIG);
    let proxy = Proxy::to(lab.port, Trap::AfterBytes(11_500_000));
    lab.join("ship", &["--coordinator", &format!("https://127.0.0.1:{}", proxy.port)]);
    let run = lab.start(BIG_JOB);
    proxy.await_caught();
    eventually("the segments that have passed to be durable", || {
        let segments = lab.path(&format!("hub/work/{run}/0.1")).read_dir().ok()?.flatten();
        let segments = segments.filter(|file| file.path().extension().is_some_and(|end| end == "parquet"));
        let bytes: u64 = segments.flat_map(|file| file.metadata()).map(|file| file.len()).sum();
        (bytes > 10_400_000).then_some(())
    });
    (lab, proxy, run)
}

#[test]
fn a_broken_link_costs_only_the_bytes_in_flight_and_frees_the_source_early() {
    let (lab, proxy, run) = stalled_upload();
    await_spooled(&lab);
    proxy.cut();
    let read = lab.watch(&run).succeeded().step("read");
    assert_eq!(read["attempts"], 1);
    let [sent, again] = ["wire_bytes", "resent_bytes"].map(|key| read[key].as_u64().unwrap());
    assert!((13_300_000..13_700_000).contains(&(sent - again)) && (1..3_000_000).contains(&again), "{read}");
    assert_eq!(lab.target.sql(DIGEST), lab.source.sql(DIGEST));
}

#[test]
fn a_transfer_outlives_a_killed_coordinator() {
    let (mut lab, proxy, run) = stalled_upload();
    lab.kill("hub");
    proxy.cut();
    lab.start_coordinator();
    assert_eq!(lab.watch(&run).succeeded().step("read")["attempts"], 1);
    assert_eq!(lab.target.sql(DIGEST), lab.source.sql(DIGEST));
}

fn await_spooled(lab: &Lab) {
    eventually("the spool to be whole", || {
        lab.files_in("ship/spool").contains(&"outcome.json".into()).then_some(())
    });
    let sessions = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'rowferry'";
    eventually("the snapshot to end", || (lab.source.sql(sessions) == "0").then_some(()));
}

#[test]
fn a_killed_agent_goes_on_from_its_spool_unless_that_is_damaged() {
    for is_damaged in [false, true] {
        let (mut lab, proxy, run) = stalled_upload();
        await_spooled(&lab);
        lab.kill("ship");
        proxy.cut();
        lab.await_step(&run, "read", |step| step["waiting_for"] == "agent `ship`, which is offline");
        assert!(!lab.files_in("hub/work").contains(&"manifest.json".into()) && !lab.target.has_table("t"));
        let digest = lab.source.sql(DIGEST);
        if is_damaged {
            lab.write(&format!("ship/spool/{run}.0.1/{}", lab.files_in("ship/spool")[0]), "damaged");
        } else {
            lab.source.sql("DROP TABLE t");
        }

        lab.start_agent("ship", &[]);
        let read = lab.watch(&run).succeeded().step("read");
        assert_eq!(read["attempts"], 1 + u8::from(is_damaged));
        assert!(read["resent_bytes"].as_u64().unwrap() < 3_000_000, "{read}");
        assert_eq!(lab.target.sql(DIGEST), digest);
        eventually("the spool to be empty", || lab.files_in("ship/spool").is_empty().then_some(()));
    }
}

/// Kills agent `ship` while most of `source` is still unread, lets `meanwhile` happen, and gives the transfer's receipt.
fn killed_midway(lab: &mut Lab, source: &str, meanwhile: impl Fn(&Lab)) -> serde_json::Value {
    lab.kill("ship");
    lab.failpoint = Some("spool.acknowledged:2".into());
    lab.start_agent("ship", &["--spool-limit", "1MiB"]);
    let run = lab.start(&format!(
        "- {{ transfer: read, agent: ship, {source} }}\n- {{ load: t, to: target, type: replace }}"
    ));
    assert_eq!(lab.await_exit("ship"), CRASHED);
    meanwhile(lab);
    lab.start_agent("ship", &[]);
    let read = lab.watch(&run).succeeded().step("read");
    assert_eq!(read["attempts"], 2);
    read
}

#[test]
fn an_unchanged_file_is_not_sent_twice_and_a_key_lets_a_table_go_on() {
    let mut targets = Targets::new();
    let lab = &mut targets.lab;
    lab.source.sql(&BIG.replace("13000", "7000"));
    lab.source.sql("ALTER TABLE t ADD PRIMARY KEY (id)");
    lab.run("- { transfer: read, from: source, table: t }\n- { load: file, to: files, file: t.parquet, type: insert }\n- { load: l, to: lite, table: t, type: insert }\n- { load: m, to: my, table: t, type: insert }").succeeded();
    let digest = lab.source.sql(DIGEST);
    lab.start_coordinator();
    lab.join("ship", &[]);

    for source in [
        "from: files, files: t.parquet",
        "from: lite, table: t, resume: key",
        "from: my, table: t, resume: key",
    ] {
        let read = killed_midway(lab, source, |_| {});
        assert!(read["wire_bytes"].as_u64().unwrap() < 7_500_000 && read["read"] == 7000, "{read}");
        assert_eq!(lab.target.sql(DIGEST), digest, "{source}");
    }
    // What lies before the last stored key is not read again.
    let change = |lab: &Lab| drop(lab.source.sql("UPDATE t SET body = '' WHERE id IN (1, 7000)"));
    let read = killed_midway(lab, "from: source, table: t, resume: key", change);
    assert!(read["notes"][0].as_str().unwrap().contains("not of one moment"), "{read}");
    assert_eq!(
        lab.target.sql("SELECT count(*), count(DISTINCT id), min(id) FILTER (WHERE body = '') FROM t"),
        "7000|7000|7000"
    );

    lab.source.sql("ALTER TABLE t DROP CONSTRAINT t_pkey");
    lab.run("- { transfer: read, from: source, table: t, resume: key }").failed(1, &["needs a primary key"]);
}
