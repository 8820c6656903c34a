//! The examples and the links of the README and the docs.

mod sessions;

use std::path::{Path, PathBuf};

use crate::lab::{Lab, PASSWORD, read_file, server};

const SHOP: &str = "CREATE TABLE customer (id int PRIMARY KEY, name text, city text); INSERT INTO customer VALUES (1, ' Ada ', 'Ulm');
    CREATE TABLE orders (id int PRIMARY KEY, status text, region_id int); INSERT INTO orders VALUES (1, 'paid', 7);
    CREATE TABLE sale (id int PRIMARY KEY, amount numeric(9,2)); INSERT INTO sale VALUES (1, 9.5)";

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

fn pages() -> Vec<(PathBuf, String)> {
    let root = root();
    let docs = root.join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let paths =
        docs.filter(|path| path.extension().is_some_and(|kind| kind == "md")).chain([root.join("README.md")]);
    paths.map(|path| (path.clone(), std::fs::read_to_string(path).unwrap())).collect()
}

fn fenced(text: &str, language: &str) -> Vec<String> {
    text.split("```")
        .filter_map(|block| Some(block.strip_prefix(language)?.strip_prefix('\n')?.to_owned()))
        .collect()
}

fn examples(language: &str) -> Vec<String> {
    pages().into_iter().flat_map(|(_, text)| fenced(&text, language)).collect()
}

fn shop() -> Lab {
    let lab = Lab::new();
    lab.source.sql(SHOP);
    lab.write("files/regions.csv", "id,name\n7,south\n");
    lab.declare(&format!(
        "shop: {{ url: '{}', journal: true }}\nwarehouse: {{ url: '{}', writable: true }}\nexports: {{ url: files }}",
        lab.source.url(),
        lab.target.url()
    ));
    lab
}

#[test]
fn every_job_moves_rows_and_every_connection_is_understood() {
    let (connections, jobs): (Vec<_>, Vec<_>) =
        examples("yaml").into_iter().partition(|text| !text.contains("transfer:"));
    assert!(jobs.len() >= 5 && connections.len() >= 4);
    for job in jobs {
        let lab = shop();
        lab.write("job.yaml", if job.starts_with('-') { format!("name: job\nsteps:\n{job}") } else { job });
        let receipt = lab.cli(&["run", "job.yaml", "--json"]).succeeded().json();
        assert!(receipt["steps"].as_array().unwrap().iter().all(|step| step["written"] == 1), "{receipt}");
    }
    let lab = Lab::new();
    lab.write_job("- { transfer: t, agent: elsewhere, from: any, table: t }");
    for text in connections {
        lab.write("example.yaml", text);
        lab.cli(&["check", "job.yaml", "--connections", "example.yaml"]).succeeded();
    }
}

/// On any page, also one whose blocks `sessions` does not run.
#[test]
fn every_command_line_is_accepted() {
    let (lab, scripts) = (shop(), examples("sh").concat().replace("\\\n", ""));
    let lines = scripts.lines().filter_map(|line| {
        let (before, command) = line.split('#').next()?.split_once("rowferry ")?;
        (before.is_empty() || before.ends_with(['(', ' ']) && before.contains('='))
            .then(|| command.split(['>', '&', ')']).next())?
    });
    let lines: Vec<Vec<_>> =
        lines.map(|line| line.split_whitespace().map(|word| word.trim_matches('\'')).collect()).collect();
    assert!(lines.len() >= 10);
    for words in &lines {
        lab.cli(&[&words[..], &["--help"]].concat()).succeeded();
    }
    lab.cli(&["copy", "--no-such-flag", "--help"]).failed(2, &[]);

    let here = format!("owner:${{PASSWORD}}@127.0.0.1:{}/{}", server().port, lab.source.name);
    let copy = lines.iter().find(|words| words.contains(&"customers.parquet")).unwrap();
    let copy: Vec<_> = copy.iter().map(|word| word.replace("reader:${PASSWORD}@db/shop", &here)).collect();
    assert!(copy[1].contains("127.0.0.1"));
    Lab::finish(lab.command(&[]).args(copy).env("PASSWORD", PASSWORD).spawn().unwrap()).succeeded();
    assert_eq!(read_file(&lab.path("customers.parquet"))["rows"][0]["city"], "Ulm");
}

#[test]
fn every_link_leads_somewhere() {
    let anchor = |line: &str| {
        let title = line.strip_prefix('#')?.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        Some(title.replace(|c: char| !c.is_alphanumeric() && c != '-' && c != '_', ""))
    };
    for (page, text) in pages() {
        for link in text
            .split("](")
            .skip(1)
            .filter_map(|rest| rest.split(')').next())
            .filter(|link| !link.contains("://"))
        {
            let (file, section) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_section = || {
                std::fs::read_to_string(&target)
                    .unwrap()
                    .lines()
                    .filter_map(anchor)
                    .any(|found| found == section)
            };
            assert!(target.exists() && (section.is_empty() || has_section()), "{}: {link}", page.display());
        }
    }
}
