//! `sslmode`, against a server whose certificate is for `localhost`.

use std::io::{Read, Write};

use crate::lab::{Lab, server};

#[test]
fn sslmode_means_what_it_does_for_libpq() {
    let lab = Lab::new();
    lab.write("root.pem", &server().authority);
    lab.write("other.pem", rcgen::generate_simple_self_signed(["localhost".into()]).unwrap().cert.pem());
    let copy = |host: &str, parameters: &str| {
        let url = format!("{}{parameters}", lab.source.url().replace("127.0.0.1", host));
        lab.cli(&[
            "copy",
            &url,
            "ssl.csv",
            "--type",
            "replace",
            "--query",
            "select ssl from pg_stat_ssl where pid = pg_backend_pid()",
        ])
    };
    for (host, parameters, encrypted) in [
        ("127.0.0.1", "?sslmode=disable", false),
        ("127.0.0.1", "", true),
        ("127.0.0.1", "?sslmode=require&connect_timeout=9", true),
        ("127.0.0.1", "?sslmode=verify-ca&sslrootcert=root.pem", true),
        ("localhost", "?sslmode=verify-full&sslrootcert=root.pem", true),
    ] {
        copy(host, parameters).succeeded();
        assert_eq!(lab.read("ssl.csv"), format!("ssl\n{encrypted}\n"), "{parameters}");
    }
    for (host, parameters) in [
        ("127.0.0.1", "?sslmode=verify-full&sslrootcert=root.pem"),
        ("localhost", "?sslmode=verify-ca&sslrootcert=other.pem"),
        ("localhost", "?sslmode=require&sslrootcert=other.pem"),
        ("localhost", "?sslmode=verify-full"),
    ] {
        copy(host, parameters).failed(1, &["certificate was not accepted", "sslrootcert"]);
    }
    copy("localhost", "?sslmode=requier").failed(1, &["did you mean `require`?"]);
}

#[test]
fn require_sends_nothing_to_a_server_without_tls() {
    let (lab, listener) = (Lab::new(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let url = format!("{}?sslmode=require", lab.source.url_at(listener.local_addr().unwrap().port()));
    let copy = lab.command(&["copy", &url, "out.csv", "--table", "t"]).spawn().unwrap();
    let (mut client, mut request, mut rest) = (listener.accept().unwrap().0, [0; 8], Vec::new());
    client
        .read_exact(&mut request)
        .and_then(|()| client.write_all(b"N"))
        .and_then(|()| client.read_to_end(&mut rest))
        .unwrap();
    assert_eq!(rest, b"");
    Lab::finish(copy).failed(1, &["does not offer TLS", "sslmode"]);
}
