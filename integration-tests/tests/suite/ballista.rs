//! Maps on a real Ballista cluster. Run them with `scripts/test-ballista`.

use std::process::{Child, Command};

use crate::lab::{Bucket, Lab, PASSWORD, bucket_server, eventually, free_port};

/// A scheduler and two executors.
struct Cluster(Vec<Child>);

impl Cluster {
    fn start(lab: &Lab, port: u16) -> Self {
        let programs = std::env::var("ROWFERRY_BALLISTA").expect("run this test with scripts/test-ballista");
        let spawn = |program: &str, arguments: String| {
            let log = std::fs::File::options()
                .create(true)
                .append(true)
                .open(lab.path(&format!("{program}.log")))
                .unwrap();
            Command::new(format!("{programs}/ballista-{program}"))
                .args(format!("--bind-host 127.0.0.1 --external-host 127.0.0.1 {arguments}").split(' '))
                .env_clear()
                .envs([
                    ("AWS_ACCESS_KEY_ID", "owner"),
                    ("AWS_SECRET_ACCESS_KEY", PASSWORD),
                    ("AWS_ALLOW_HTTP", "true"),
                ])
                .env("AWS_ENDPOINT", format!("http://127.0.0.1:{}", bucket_server().port))
                .env("TMPDIR", lab.path(""))
                .stdout(log.try_clone().unwrap())
                .stderr(log)
                .spawn()
                .unwrap()
        };
        let mut cluster = Self(vec![spawn("scheduler", format!("--flight-sql --bind-port {port}"))]);
        eventually("the scheduler", || std::net::TcpStream::connect(("127.0.0.1", port)).ok());
        for _ in 0..2 {
            let [data, control, health] = [(); 3].map(|()| free_port());
            let own = format!("--bind-port {data} --bind-grpc-port {control} --bind-health-port {health}");
            cluster
                .0
                .push(spawn("executor", format!("--scheduler-host 127.0.0.1 --scheduler-port {port} {own}")));
            eventually("an executor", || std::net::TcpStream::connect(("127.0.0.1", data)).ok());
        }
        cluster
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|process| drop(process.kill().and_then(|()| process.wait())));
    }
}

fn lab() -> (Lab, Bucket, u16) {
    let (mut lab, bucket, port) = (Lab::new(), Bucket::new(), free_port());
    lab.declare(&format!("big: {{ url: 'ballista://127.0.0.1:{port}', allow_sql: true }}"));
    lab.start_coordinator_with(&["--work", &bucket.work()]);
    (lab, bucket, port)
}

/// The query on both engines, into the tables `here` and `there`.
fn both(sql: &str, more: &str) -> String {
    format!(
        "\n- {{ map: embedded, sql: {sql:?} }}\n- {{ load: here, to: target, type: replace }}
- {{ map: distributed, engine: big, sql: {sql:?}, {more} }}\n- {{ load: there, to: target, type: replace }}"
    )
}

#[track_caller]
fn check_same(lab: &Lab, rows: usize) {
    assert_eq!(lab.target.dump("TABLE there"), lab.target.dump("TABLE here"));
    assert_eq!(lab.target.definition("there"), lab.target.definition("here"));
    assert_eq!(lab.target.dump("TABLE there").len(), rows);
    lab.target.sql("DROP TABLE here, there");
}

#[test]
fn tpch_gives_the_same_rows_and_outlasts_the_cluster() {
    const SQL: &str = "select n_name, extract(year from o_orderdate) as year, count(*) as lines, max(l_shipdate) as last,
        sum(l_extendedprice * (1 - l_discount)) as revenue
        from lineitem join orders on l_orderkey = o_orderkey join customer on o_custkey = c_custkey join nation on c_nationkey = n_nationkey
        where l_shipdate > date '1992-03-15' group by 1, 2";
    let (lab, bucket, port) = lab();
    let generator =
        std::path::Path::new(&std::env::var("ROWFERRY_PYTHON").unwrap()).with_file_name("tpchgen-cli");
    let generated = Command::new(generator)
        .args(["parquet", "-s", "0.05", "--output-dir"])
        .arg(lab.path("files"))
        .status();
    assert!(generated.unwrap().success());
    let transfers = ["lineitem", "orders", "customer", "nation"]
        .map(|table| format!("- {{ transfer: {table}, from: files, files: {table}.parquet }}"));
    let segments = || bucket.keys().into_iter().filter(|key| key.ends_with(".parquet")).collect::<Vec<_>>();

    let cluster = Cluster::start(&lab, port);
    lab.run_on_fleet(&(transfers.join("\n") + &both(SQL, ""))).succeeded();
    check_same(&lab, 25 * 7);

    let run = lab.start(&(transfers.join("\n") + &both(SQL, "retries: 0, after: [here]")));
    lab.await_step(&run, "distributed", |step| step["state"] == "running");
    let stored = segments();
    drop(cluster);
    assert_eq!(lab.watch(&run).step("distributed")["error"]["code"], "unreachable");
    assert!(!lab.target.has_table("there") && stored.iter().all(|key| segments().contains(key)));

    let _cluster = Cluster::start(&lab, port);
    assert_eq!(lab.cli(&["retry", &run, "--wait", "--json"]).succeeded().step("lineitem")["attempts"], 1);
    check_same(&lab, 25 * 7);
}

#[test]
fn inputs_mean_on_the_cluster_what_they_mean_here() {
    let (mut lab, _bucket, port) = lab();
    let _cluster = Cluster::start(&lab, port);
    ["shop-1", "shop-2"].iter().for_each(|agent| lab.join(agent, &[]));
    lab.cli(&["connections", "test", "big"]).succeeded();
    lab.source.sql(
        r#"CREATE TABLE sale ("Id" int, code char(4), price numeric, at timestamptz, until date, "it's" text);
           INSERT INTO sale VALUES (1, 'a', 10.5, '2026-01-01 10:00Z', 'infinity', 'secret'), (2, 'a', 9.25, NULL, NULL, NULL), (3, 'b', 1, NULL, NULL, '');
           CREATE TABLE refund ("Id" int, at timestamptz)"#,
    );
    let run = |sql| {
        lab.run_on_fleet(&format!(
            "- {{ transfer: shops, agent: 'shop-*', from: source, tables: '*' }}{}",
            both(sql, "")
        ))
    };
    run(r#"select s._agent, s.Id, s.at, r.at as back, until, "it's", price * 2 as twice from shops.sale s left join shops.refund r on s.Id = r.Id
           where code = 'a' and price > 9"#).succeeded();
    check_same(&lab, 4);
    lab.cli(&["plan", "job"]).succeeded();
    run("select _agent, count(*) as n, sum(Id) as total from shops.sale where Id > 3 group by 1").succeeded();
    check_same(&lab, 0);
    run(r#"select _agent, avg(price) as mean, sum(price) / 3 as third, sum(Id * 2) as total, upper(max(code)) as code from shops.sale group by 1"#).succeeded();
    check_same(&lab, 2);
    run("select _agent, count(*) over (partition by code) as n from shops.sale where Id * Id = 2")
        .succeeded();
    check_same(&lab, 0);
    run("select _agent, extract(year from arrow_cast(at, 'Timestamp(ns)')) as year from shops.sale")
        .succeeded();
    check_same(&lab, 6);
    for (sql, words) in [
        ("select max(until) as last from shops.sale", "infinity"),
        (r#"select cast("it's" as int) as n from shops.sale"#, "try_cast"),
        ("select Id + 2147483647 as n from shops.sale", "wider type"),
        ("select Id * 9000000000000000000 as n from shops.sale", "wider type"),
        (
            "select Id not in (select Id from shops.refund) as n from shops.sale",
            "scheduler failed on the query",
        ),
        ("select price ^ 2 as n from shops.sale", "without `engine`"),
    ] {
        let error = run(sql).step("distributed")["error"].to_string();
        assert!(error.contains(words) && !error.contains("secret"), "{error}");
    }
}
