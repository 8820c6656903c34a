//! Dimensions that follow a journal.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::lab::{Kind, Lab, TARGETS, Targets};

/// One version, with the value that `rank` had before its last change.
#[derive(Clone)]
struct Version {
    id: u32,
    city: u32,
    rank: u32,
    old_rank: Option<u32>,
    is_current: bool,
}

/// Makes a random change in the model, and returns it as a statement for the source.
fn change(random: &mut StdRng, versions: &mut Vec<Version>) -> String {
    let [id, city, rank] = [3, 2, 3].map(|below| random.random_range(0..below));
    let current = versions.iter_mut().find(|version| version.id == id && version.is_current);
    if random.random_ratio(1, 6) {
        current.into_iter().for_each(|version| version.is_current = false);
        return format!("DELETE FROM t WHERE id = {id};");
    }
    let mut new = Version { id, city, rank, old_rank: None, is_current: true };
    if let Some(current) = current {
        new.old_rank = if rank == current.rank { current.old_rank } else { Some(current.rank) };
        if city == current.city {
            *current = new;
        } else {
            current.is_current = false;
            versions.push(new);
        }
    } else {
        versions.push(new);
    }
    format!(
        "INSERT INTO t VALUES ({id}, {city}, {rank}) ON CONFLICT (id) DO UPDATE SET city = {city}, rank = {rank};"
    )
}

#[test]
fn many_changes_of_one_key_in_a_batch_give_the_versions_that_single_ones_would() {
    let targets = Targets::new();
    let lab = &targets.lab;
    let keys = "type: scd, scd: { version: v, surrogate_key: sk, previous: { rank: old_rank } }";
    let loads = TARGETS.map(|kind| format!("\n- {{ load: {}, {}, {keys} }}", kind.name(), kind.to("t")));
    let job = format!("- {{ transfer: read, from: source, table: t, mode: journal }}{}", loads.concat());
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY, city int, rank int)");
    let mut random = StdRng::seed_from_u64(3);
    let mut versions = Vec::new();
    for changes in [0, 60, 25, 40] {
        lab.source.sql(&(0..changes).map(|_| change(&mut random, &mut versions)).collect::<String>());
        lab.run(&job).succeeded();
    }
    let row = |(place, version): (usize, &Version)| {
        let Version { id, city, rank, old_rank, is_current } = version;
        let number = versions[..=place].iter().filter(|other| other.id == *id).count();
        let old_rank = old_rank.map_or("-".into(), |rank| rank.to_string());
        format!("{id}|{number}|{city}|{rank}|{old_rank}|{}", u8::from(*is_current))
    };
    let mut expected: Vec<String> = versions.iter().enumerate().map(row).collect();
    expected.sort();
    for kind in TARGETS {
        assert_eq!(targets.rows(kind, "t", "id v city rank old_rank is_current"), expected, "{kind:?}");
        let mut surrogates = targets.rows(kind, "t", "sk");
        surrogates.dedup();
        assert_eq!(surrogates.len(), expected.len(), "{kind:?}");
    }
    let overlapping = "SELECT count(*) FROM t, t AS next WHERE next.id = t.id AND next.v = t.v + 1
        AND (t.valid_from < t.valid_to AND t.valid_to <= next.valid_from) IS NOT TRUE";
    assert_eq!(lab.target.sql(overlapping), "0");
}

/// A sequence counts the statements that add versions.
#[test]
fn a_busy_key_takes_few_statements_and_a_table_that_is_read_again_only_its_differences() {
    let lab = Lab::new();
    let job =
        "- { transfer: read, from: source, table: t, mode: journal }\n- { load: t, to: target, type: scd }";
    lab.source.sql("CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 0), (2, 0), (3, 7)");
    lab.run(job).succeeded();
    lab.target.sql(
        "CREATE SEQUENCE statements;
         CREATE FUNCTION tally() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM nextval(''statements''); RETURN NULL; END';
         CREATE TRIGGER tally BEFORE INSERT ON t EXECUTE FUNCTION tally()",
    );
    lab.source
        .sql("DO $$ BEGIN FOR i IN 1..500 LOOP UPDATE t SET n = i WHERE id = 1; COMMIT; END LOOP; END $$");
    assert_eq!(lab.run(job).succeeded().step("t")["updated"], 500);
    assert_eq!(lab.target.sql("SELECT count(*), (SELECT last_value FROM statements) FROM t"), "503|2");

    lab.source.sql("ALTER TABLE t ALTER n TYPE int USING CASE id WHEN 3 THEN 8 ELSE n END");
    let load = lab.run(job).succeeded().step("t");
    assert_eq!([&load["updated"], &load["unchanged"]], [1, 2]);
    lab.source.sql("DELETE FROM t; ALTER TABLE t ALTER n TYPE int USING n + 1");
    assert_eq!(lab.run(job).succeeded().step("t")["deleted"], 3);
}

#[test]
fn a_closed_version_keeps_a_time_that_mysql_would_set_on_update() {
    let targets = Targets::new();
    targets.mysql.sql(
        "CREATE TABLE t (id int, n int, at datetime ON UPDATE CURRENT_TIMESTAMP,
            valid_from datetime(6), valid_to datetime(6), is_current boolean)",
    );
    for rows in ["1,1,2024-01-01 10:00:00", "1,2,2024-02-02 10:00:00"] {
        targets.load_csv(Kind::Mysql, &format!("id,n,at\n{rows}\n"), "type: scd, key: [id]").succeeded();
    }
    assert_eq!(targets.rows(Kind::Mysql, "t", "n at"), ["1|2024-01-01 10:00:00", "2|2024-02-02 10:00:00"]);
}
