//! A host's connections set the rules, whatever a job says.

use std::os::unix::fs::symlink;

use crate::lab::{Lab, PASSWORD};

#[test]
fn a_database_connection_permits_only_what_it_declares() {
    let lab = Lab::new();
    let tables = "CREATE TABLE open (id int); CREATE TABLE secret (id int); INSERT INTO open VALUES (1);";
    lab.source.sql(&format!("{tables} CREATE SCHEMA hr; CREATE TABLE hr.open (id int)"));
    lab.sqlite("shop.db").execute_batch(tables).unwrap();
    for url in [lab.source.url(), "sqlite://shop.db".into()] {
        lab.declare(&format!("db: {{ url: '{url}', allow: [op*] }}\nrw: {{ url: '{url}', allow: [open], writable: true }}\nsql: {{ url: '{url}', allow_sql: true }}"));
        let read = "- { transfer: read, from: db, table: open }";
        lab.run(read).succeeded();
        lab.run(&read.replace("open", "secret")).failed(1, &["does not permit", "`allow`"]);
        assert!(
            !lab.run(&read.replace("open", "opecret")).failed(1, &["no table"]).stderr.contains("secret")
        );
        lab.run(&read.replace("table: open", "query: select 1")).failed(1, &["allow_sql: true"]);
        lab.run(&read.replace("open", "open, where: id in (select id from secret)")).failed(2, &["subquery"]);
        lab.run(&format!("{read}\n- {{ load: open, to: db, type: insert }}"))
            .failed(1, &["read-only", "writable: true"]);
        lab.run(&format!("{read}\n- {{ load: secret, to: rw, type: insert }}"))
            .failed(1, &["does not permit"]);
        let (copy, attach) = (
            format!("vacuum into '{}'", lab.path("copy.db").display()),
            format!("attach '{}' as x", lab.path("copy.db").display()),
        );
        for query in [
            "delete from open returning id",
            "with d as (delete from open returning id) select * from d",
            "select 1; delete from open",
            "select 1) q) to stdout; --",
            &copy,
            &attach,
        ] {
            assert_eq!(
                lab.run(&format!("- {{ transfer: read, from: sql, query: \"{query}\" }}")).status,
                Some(1),
                "{query}"
            );
        }
    }
    assert_eq!(lab.source.sql("TABLE open"), "1");
    assert_eq!(lab.sqlite("shop.db").query_row("SELECT count(*) FROM open", [], |row| row.get(0)), Ok(1));
    assert!(!lab.path("copy.db").exists());

    lab.declare(&format!(
        "db: {{ url: '{0}', allow: [open, h*] }}\nall: {{ url: '{0}', allow: [public.*] }}",
        lab.source.url()
    ));
    lab.run("- { transfer: read, from: db, table: hr.open }").failed(1, &["does not permit `hr.open`"]);
    lab.run("- { transfer: read, from: all, table: secret }").succeeded();
    lab.run("- { transfer: read, from: all, table: pg_catalog.pg_authid }").failed(1, &["does not permit"]);
    lab.run("- { transfer: read, from: all, table: open, where: pg_sleep(0) is null }")
        .failed(1, &["`pg_sleep` cannot run at the source"]);
}

#[test]
fn a_path_cannot_leave_its_folder() {
    let lab = Lab::new();
    lab.declare("some: { url: files, allow: [public/*] }");
    for file in ["outside/secret.csv", "files/in.csv", "files/public/a.csv"] {
        lab.write(file, "id\n1\n");
    }
    for (target, link) in [
        ("../outside", "files/door"),
        ("../outside/secret.csv", "files/link.csv"),
        ("../outside/new.csv", "files/dangling.csv"),
        ("../in.csv", "files/public/inner.csv"),
    ] {
        symlink(target, lab.path(link)).unwrap();
    }
    let (read, absolute) = (
        |path: &str| format!("- {{ transfer: read, from: files, files: '{path}' }}"),
        lab.path("outside/secret.csv"),
    );
    for path in [
        "../outside/secret.csv",
        "public/../../outside/secret.csv",
        absolute.to_str().unwrap(),
        "link.csv",
        "door/secret.csv",
        "door/*.csv",
        "l*.csv",
    ] {
        lab.run(&read(path)).failed(1, &["leads outside"]);
    }
    for path in [
        "../outside/new.csv",
        absolute.to_str().unwrap(),
        "link.csv",
        "dangling.csv",
        "door/new.csv",
        "door/sub/new.csv",
    ] {
        lab.run(&format!(
            "{}\n- {{ load: write, to: files, file: '{path}', type: replace }}",
            read("in.csv")
        ))
        .failed(1, &["leads outside"]);
    }
    assert_eq!(
        (lab.files_in("outside"), lab.read("outside/secret.csv")),
        (vec!["secret.csv".into()], "id\n1\n".into())
    );

    lab.run(&read("public/inner.csv")).succeeded();
    lab.run(&read("public/a.csv").replace("from: files", "from: some")).succeeded();
    for path in ["in.csv", "public/inner.csv"] {
        lab.run(&read(path).replace("from: files", "from: some")).failed(1, &["does not permit `in.csv`"]);
    }
}

#[test]
fn a_map_reaches_no_file() {
    let lab = Lab::new();
    lab.write("files/in.csv", "id\n1\n");
    let (secret, out) =
        (lab.path("files/in.csv").display().to_string(), lab.path("out.csv").display().to_string());
    for sql in [
        format!("select * from '{secret}'"),
        format!("copy read to '{out}'"),
        format!("create external table x stored as csv location '{secret}'"),
        "select * from information_schema.df_settings".into(),
    ] {
        let ran = lab.run(&format!(
            "- {{ transfer: read, from: files, files: in.csv }}\n- {{ map: m, sql: \"{sql}\" }}"
        ));
        assert_eq!(ran.status, Some(2), "{sql}");
    }
    assert!(!lab.path("out.csv").exists());
}

#[test]
fn access_code_runs_before_each_step_unless_the_host_lets_a_step_skip_it() {
    let lab = Lab::new();
    lab.source.sql("CREATE SCHEMA site; CREATE TABLE site.t AS SELECT 'site' AS v; CREATE TABLE t AS SELECT 'public' AS v");
    lab.sqlite("a.db").execute_batch("CREATE TABLE t AS SELECT 'main' AS v").unwrap();
    let (url, code) = (lab.source.url(), "on_connect: SET search_path = site");
    lab.declare(&format!(
        "fixed: {{ url: '{url}', writable: true, {code} }}
optional: {{ url: '{url}', {code}, on_connect_optional: true }}
broken: {{ url: '{url}', on_connect: \"SET app.key IS '{PASSWORD}'\" }}
lite: {{ url: 'sqlite://a.db', allow_sql: true, on_connect: \"CREATE TEMP VIEW w AS SELECT 'view' AS v\" }}"
    ));
    let copy = |source: &str| {
        lab.run(&format!(
            "- {{ transfer: read, from: {source} }}\n- {{ load: out, to: fixed, type: insert }}"
        ))
    };
    for source in
        ["fixed, table: t", "optional, table: t, access_code: false", "lite, query: select v from w"]
    {
        copy(source).succeeded();
    }
    assert_eq!(lab.source.sql("TABLE site.out"), "site\npublic\nview");
    copy("fixed, table: t, access_code: false").failed(1, &["on_connect_optional"]);
    copy("broken, table: t").failed(1, &["`on_connect` failed", "syntax error"]);
}
