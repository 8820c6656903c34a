//! Seeded changes while a continuous job follows them and its processes are killed.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::lab::{Database, Lab, Mysql, eventually};

fn change(random: &mut StdRng) -> String {
    let [id, other, n] = [60, 60, 1000].map(|below| random.random_range(0..below));
    let free = format!("NOT EXISTS (SELECT 1 FROM (SELECT id FROM t) AS o WHERE o.id = {other})");
    match random.random_range(0..100) {
        0..30 => format!(
            "INSERT INTO t SELECT {other}, {n}, repeat('{n:032x}', {}) FROM (SELECT 1) AS one WHERE {free};",
            n % 3 * 200
        ),
        30..60 => format!("UPDATE t SET n = n + 1 WHERE id BETWEEN {id} AND {};", id + 5),
        60..70 => format!("UPDATE t SET body = nullif('{}', '0') WHERE id = {id};", n % 3),
        70..85 => format!("UPDATE t SET id = {other} WHERE id = {id} AND {free};"),
        _ => format!("DELETE FROM t WHERE id = {id};"),
    }
}

/// `source` runs statements there, and gives the rows.
fn converges(mut lab: Lab, from: &str, seed: u64, source: &(dyn Fn(&str) -> String + Sync)) {
    const ROWS: &str = "SELECT id, n, coalesce(body, '-') FROM t ORDER BY id";
    lab.start_coordinator();
    lab.join("branch", &[]);
    let (stops, rounds) = (AtomicBool::new(false), AtomicU32::new(0));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut random = StdRng::seed_from_u64(seed);
            while !stops.load(SeqCst) && rounds.fetch_add(1, SeqCst) < 2000 {
                let transaction = |_| {
                    format!(
                        "BEGIN; {} COMMIT;",
                        (0..random.random_range(1..8)).map(|_| change(&mut random)).collect::<String>()
                    )
                };
                let transactions: String = (0..6).map(transaction).collect();
                source(&(transactions + if random.random_ratio(1, 25) { "TRUNCATE t" } else { "" }));
                std::thread::sleep(std::time::Duration::from_millis(60));
            }
        });
        lab.write_job(&format!(
            "- {{ transfer: read, agent: branch, from: {from}, table: t, mode: journal }}
- {{ load: t, to: target, type: apply }}
- {{ load: trail, to: target, type: insert }}
schedule: continuous"
        ));
        lab.cli(&["apply", "job.yaml"]).succeeded();
        let mut random = StdRng::seed_from_u64(seed + 1);
        for _ in 0..5 {
            let until = rounds.load(SeqCst) + random.random_range(2..20);
            eventually("more changes", || (rounds.load(SeqCst) >= until).then_some(()));
            if random.random() {
                lab.kill("branch");
                lab.start_agent("branch", &[]);
            } else {
                lab.kill("hub");
                lab.start_coordinator();
                lab.await_agent("branch", true);
            }
        }
        stops.store(true, SeqCst);
    });
    let expected = source(&format!("INSERT INTO t VALUES (-1, 0, NULL); {ROWS}"));
    eventually("the last change", || {
        let has_it = |table| {
            lab.target.has_table(table)
                && lab.target.sql(&format!("SELECT 1 FROM {table} WHERE id = -1")) == "1"
        };
        (has_it("t") && has_it("trail")).then_some(())
    });
    assert_eq!(lab.target.sql(ROWS), expected);
    assert_eq!(
        lab.target.sql(
            "SELECT count(*) = max(_seq), count(*) = count(DISTINCT _seq), bool_or(_op = 'UP') FROM trail"
        ),
        "t|t|t"
    );

    lab.cli(&["jobs", "delete", "job", "--force"]).succeeded();
    assert_eq!(
        lab.source.sql(
            "SELECT count(*) FROM pg_replication_slots WHERE database = current_database() AND NOT temporary"
        ),
        "0"
    );
}

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, n int, body text);";

#[test]
fn postgres_converges() {
    let lab = Lab::new();
    let source = Database { name: lab.source.name.clone(), port: lab.source.port };
    source.sql(&format!("{TABLE} ALTER TABLE t ALTER body SET STORAGE EXTERNAL"));
    converges(lab, "source", 1, &|sql| source.sql(sql));
}

#[test]
fn mysql_converges() {
    let (lab, mysql) = (Lab::new(), Mysql::new());
    lab.declare(&format!("my: {{ url: '{}', journal: true }}", mysql.url()));
    mysql.sql(TABLE);
    converges(lab, "my", 2, &|sql| mysql.sql(sql));
}
