//! Links that are slow, break in the middle of a segment, or lead through an HTTP proxy.

use std::path::{Path, PathBuf};

use rowferry_conformance::server::{PASSWORD, Server};

use crate::lab::{CRASHED, Lab, Proxy, Trap, eventually};

const UPLOAD: &str =
    "- { transfer: read, agent: ship, from: source, table: t }\n- { load: t, to: target, type: replace }";
const DOWNLOAD: &str =
    "- { transfer: read, from: source, table: t }\n- { load: t, agent: ship, to: target, type: replace }";
pub(crate) const FAILPOINTS: &str = "piece.storing piece.stored";
const DIGEST: &str = "SELECT md5(body) FROM t";

/// Makes a table of one cell that does not compress, and so of one segment.
fn lab_with_cell(bytes: usize) -> Lab {
    let lab = Lab::fleet(&[]);
    let hashes = bytes / 64;
    lab.source.sql(&format!(
        "CREATE TABLE t AS SELECT string_agg(sha512(int4send(n)), '') AS body FROM generate_series(1, {hashes}) n"
    ));
    lab
}

fn join_through(lab: &mut Lab, trap: Trap, more: &[&str]) -> Proxy {
    let proxy = Proxy::to(lab.port, trap);
    lab.join("ship", &[&["--coordinator", &format!("https://127.0.0.1:{}", proxy.port)], more].concat());
    proxy
}

fn files_below(folder: &Path) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    entries.flat_map(|path| if path.is_dir() { files_below(&path) } else { vec![path] }).collect()
}

/// Waits until the files in `folder` whose paths hold `word` have more than 2.6 MB together, and returns them.
fn await_kept(lab: &Lab, folder: &str, word: &str) -> Vec<PathBuf> {
    eventually("the start of the segment to be kept", || {
        let mut files = files_below(&lab.path(folder));
        // A `#` marks a file that the store is still writing.
        files.retain(|file| file.to_str().is_some_and(|path| path.contains(word) && !path.contains('#')));
        let bytes: u64 = files.iter().flat_map(|file| file.metadata()).map(|file| file.len()).sum();
        (bytes > 2_600_000).then_some(files)
    })
}

#[test]
fn a_segment_goes_on_at_its_byte_after_both_ends_were_killed_unless_its_start_is_damaged() {
    let directions = [
        (UPLOAD, Trap::AfterBytes(3_000_000), "hub/work", "partial"),
        (DOWNLOAD, Trap::AfterReceiving(3_000_000), "ship/spool", "_inbox"),
    ];
    for (job, trap, folder, word) in directions {
        for is_damaged in [false, true] {
            let mut lab = lab_with_cell(4_000_000);
            let proxy = join_through(&mut lab, trap, &[]);
            let run = lab.start(job);
            proxy.await_caught();
            let kept = await_kept(&lab, folder, word);
            lab.kill("ship");
            lab.kill("hub");
            proxy.cut();
            if is_damaged {
                let mut bytes = std::fs::read(&kept[0]).unwrap();
                bytes[1000] ^= 1;
                std::fs::write(&kept[0], bytes).unwrap();
            }

            lab.start_coordinator();
            lab.start_agent("ship", &[]);
            lab.watch(&run).succeeded();
            assert_eq!(lab.target.sql(DIGEST), lab.source.sql(DIGEST));
            let expected = if is_damaged { 8_000_000..8_600_000 } else { 4_000_000..4_600_000 };
            assert!(expected.contains(&proxy.carried()), "{word}, {is_damaged}: {}", proxy.carried());
            eventually("nothing to be left", || files_below(&lab.path(folder)).is_empty().then_some(()));
        }
    }
}

#[test]
fn the_coordinator_crashes_around_storing_a_piece() {
    let mut lab = lab_with_cell(350_000);
    lab.join("ship", &["--rate", "100kB/s"]);
    for point in FAILPOINTS.split(' ') {
        lab.kill("hub");
        lab.failpoint = Some(point.into());
        lab.start_coordinator();
        let run = lab.start(UPLOAD);
        assert_eq!(lab.await_exit("hub"), CRASHED);
        lab.start_coordinator();
        assert_eq!(lab.watch(&run).succeeded().step("read")["attempts"], 1);
        assert_eq!(lab.target.sql(DIGEST), lab.source.sql(DIGEST));
    }
}

#[test]
fn a_slow_step_shows_its_rate_and_then_its_stall_until_the_silent_link_is_given_up() {
    let mut lab = lab_with_cell(1_200_000);
    let proxy = join_through(&mut lab, Trap::AfterBytes(1_000_000), &["--rate", "100kB/s"]);
    let run = lab.start(UPLOAD);
    lab.await_step(&run, "read", |step| {
        let (Some(rate), Some(seconds)) = (step["bytes_per_second"].as_u64(), step["seconds_left"].as_u64())
        else {
            return false;
        };
        // The two figures must agree with the bytes that are left, however fast this machine is.
        let bytes_left = 1_200_000 - step["wire_bytes"].as_u64().unwrap();
        assert!((rate * seconds).abs_diff(bytes_left) < 300_000, "{step}");
        true
    });
    proxy.await_caught();
    eventually("the stall to show", || {
        std::thread::sleep(std::time::Duration::from_millis(500));
        let shown = lab.cli(&["runs", "show", &run]).stdout;
        shown.contains("step `read` on ship: no progress for").then_some(())
    });

    // Nobody closes the connection, so only its silence can end it.
    let read = lab.watch(&run).succeeded().step("read");
    assert!(read["attempts"] == 1 && read["seconds_left"].is_null() && read["stalled_seconds"].is_null());
    assert!(proxy.carried() < 1_400_000, "{}", proxy.carried());
    assert_eq!(lab.target.sql(DIGEST), lab.source.sql(DIGEST));
}

/// Starts Tinyproxy, which lets the user `site` through, and only to this port.
fn start_http_proxy(port: u16) -> Server {
    let script = format!(
        "printf 'Listen 127.0.0.1\\nPort %s\\nAllow 127.0.0.1\\nConnectPort {port}\\nBasicAuth site %s\\n' \
        \"$PORT\" \"$(cat password)\" >proxy.conf; tinyproxy -d -c proxy.conf >log 2>&1 &"
    );
    Server::start(&script, "TERM", |port| std::net::TcpStream::connect(("127.0.0.1", port)).is_ok())
}

#[test]
fn agents_and_clients_reach_the_coordinator_through_a_proxy_with_a_password() {
    let mut lab = lab_with_cell(100_000);
    let server = start_http_proxy(lab.port);
    let counter = Proxy::to(server.port, Trap::AfterBytes(usize::MAX));
    let proxy = format!("http://site:{PASSWORD}@127.0.0.1:{}", counter.port);
    let wrong = proxy.replace("site:", "site:not-");

    let invite = lab.invite("ship");
    lab.cli(&["agent", "--data", "ship", "--join", &invite, "--proxy", &wrong])
        .failed(1, &["through the proxy", "password"]);
    lab.start_agent("ship", &["--join", &invite, "--proxy", &proxy]);
    lab.run_on_fleet(UPLOAD).succeeded();
    assert_eq!(lab.target.sql(DIGEST), lab.source.sql(DIGEST));
    assert!(counter.carried() > 100_000);
    assert!(!lab.read("ship.log").contains(PASSWORD) && !lab.read("ship/identity.yaml").contains(PASSWORD));

    let list_with = |variables: &[(&str, &str)]| {
        Lab::finish(lab.command(&["runs", "list"]).envs(variables.iter().copied()).spawn().unwrap())
    };
    list_with(&[("HTTPS_PROXY", &proxy)]).succeeded();
    list_with(&[("https_proxy", &wrong)]).failed(1, &["through the proxy"]);
    list_with(&[("HTTPS_PROXY", &wrong), ("NO_PROXY", "example.com, 127.0.0.0/8")]).succeeded();
    list_with(&[("HTTPS_PROXY", &wrong), ("ROWFERRY_PROXY", &proxy)]).succeeded();
    for (part, mistake) in [("http:", "socks5:"), ("site:", "site:p@"), ("@", "/p@")] {
        let malformed = proxy.replace(part, mistake);
        lab.cli(&["runs", "list", "--proxy", &malformed]).failed(2, &["--proxy", "http://HOST:PORT"]);
    }
}

#[test]
fn an_idle_site_stays_fresh_with_rare_heartbeats_and_is_not_watched_by_its_old_labels() {
    let mut lab = Lab::fleet(&[]);
    lab.source.sql("CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (LIKE a INCLUDING ALL); INSERT INTO a VALUES (1)");
    lab.join("ship", &["--keep-alive", "1h"]);
    lab.cli(&["agents", "label", "ship", "kind=a"]).succeeded();
    lab.write(
        "job.yaml",
        "name: job\nschedule: continuous\nfresh_within: 3s\nsteps:
- { transfer: read, agent: 'shi*', from: source, table: '${agent.kind}', cursor: id }
- { load: t, to: target, table: t, type: upsert }",
    );
    lab.cli(&["apply", "job.yaml"]).succeeded();
    let status = || lab.cli(&["status", "--json"]).json()[0].clone();
    eventually("the first load", || status()["loaded_at"].as_str().map(drop));

    // Only a report of the watch can make the lag fall, since no run is made.
    let mut last_lag = 0.0;
    let mut falls = 0;
    eventually("the watch to report several times", || {
        let lag = status()["lag_seconds"].as_f64()?;
        falls += u8::from(lag < last_lag);
        last_lag = lag;
        (falls == 3).then_some(())
    });

    lab.cli(&["agents", "label", "ship", "kind=b"]).succeeded();
    eventually("the site to be stopped for its new table", || status()["error"].as_object().map(drop));
}
