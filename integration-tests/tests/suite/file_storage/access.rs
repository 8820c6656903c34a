//! A rewritten file keeps who may read it. Only root can give files to other users, so the tests ask `sudo` for that.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::{Command, Stdio};

use crate::lab::{Lab, Ran, binary, python};

const ROOT: u32 = 0;
const NOBODY: u32 = 65534;
/// `acl(user)` lets the owner write, and only that user read.
const ACLS: &str = "
import os, struct
def acl(user):
    entries = [(1, 7, -1), (2, 4, user), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    return struct.pack('<I', 2) + b''.join(struct.pack('<HHi', *entry) for entry in entries)
def show(path):
    status = os.stat(path)
    print(status.st_uid, status.st_gid, oct(status.st_mode), sorted((name, os.getxattr(path, name)) for name in os.listxattr(path)))
";

fn lab() -> Lab {
    let lab = Lab::new();
    lab.write("in.csv", "id\n1\n");
    lab
}

fn set_mode(lab: &Lab, path: &str, mode: u32) {
    std::fs::set_permissions(lab.path(path), PermissionsExt::from_mode(mode)).unwrap();
}

fn own_user() -> u32 {
    std::fs::metadata("/proc/self").unwrap().uid()
}

fn python_as_root(lab: &Lab, program: &str, arguments: &[&str]) -> Ran {
    let mut command = Command::new(if own_user() == ROOT { "env" } else { "sudo" });
    command.arg(python().get_program()).args(["-B", "-c", program]).args(arguments).current_dir(lab.path(""));
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    Lab::finish(command.spawn().expect("these tests need root or sudo"))
}

/// Runs a Python program as root, with the functions of [`ACLS`], and gives its output.
fn as_root(lab: &Lab, program: &str) -> String {
    python_as_root(lab, &format!("{ACLS}{program}"), &[]).succeeded().stdout
}

/// The binary is opened beforehand, since that user may not reach its folder.
fn cli_as(lab: &Lab, user: u32, arguments: &[&str]) -> Ran {
    set_mode(lab, "", 0o755);
    let program = format!(
        "import os, sys
binary = os.open(sys.argv[1], os.O_RDONLY)
os.setgroups([]); os.setgid({user}); os.setuid({user})
os.execve(binary, sys.argv[1:], {{}})"
    );
    python_as_root(lab, &program, &[&[binary().to_str().unwrap()], arguments].concat())
}

#[test]
fn the_next_version_has_the_same_owner_group_mode_and_acl() {
    let lab = lab();
    let targets: [&[&str]; 3] =
        [&["out/listed.csv"], &["out/plain.parquet"], &["out/parts/", "--to-option", "format=csv"]];
    let replacements = targets.map(|target| [&["copy", "in.csv", "--type", "replace"], target].concat());
    let files = "import glob\nfiles = ['out/listed.csv', 'out/plain.parquet', *glob.glob('out/parts/part-*'), max(glob.glob('out/parts/_manifests/*'))]";
    let show = || as_root(&lab, &format!("{files}\nfor file in files: show(file)"));
    for replace in &replacements {
        lab.cli(replace).succeeded();
    }
    as_root(
        &lab,
        &format!(
            "{files}
for file in files:
    os.chown(file, 1001, 2002)
    os.chmod(file, 0o640)
for file in files[0], files[2]:
    os.setxattr(file, 'system.posix_acl_access', acl(1003))
    os.setxattr(file, 'user.origin', b'till')
os.setxattr('out', 'system.posix_acl_default', acl(1004))"
        ),
    );
    let before = show();
    lab.write("in.csv", "id\n2\n");
    for replace in &replacements {
        cli_as(&lab, ROOT, replace).succeeded();
    }
    assert_eq!(show(), before);
    assert_eq!(as_root(&lab, "print(open('out/listed.csv').read(), end='')"), "id\n2\n");
}

#[test]
fn a_new_file_gets_the_group_and_default_acl_of_its_own_folder() {
    let lab = lab();
    lab.write("files/in.csv", "id\n1\n");
    std::fs::create_dir(lab.path("files/team")).unwrap();
    as_root(
        &lab,
        "os.chown('files/team', -1, 2002); os.chmod('files/team', 0o2770)
os.setxattr('files/team', 'system.posix_acl_default', acl(1003))",
    );
    lab.write("files/team/model", "");
    lab.run(
        "- { transfer: read, from: files, files: in.csv }
- { load: near, to: files, file: team/t.csv, type: replace }
- { load: deep, to: files, file: team/a/b/t.csv, type: replace }",
    )
    .succeeded();
    let shown =
        lab.python(&format!("{ACLS}for name in 'model', 't.csv', 'a/b/t.csv': show('files/team/' + name)"));
    let lines: Vec<&str> = shown.lines().collect();
    assert!(lines[0].contains(" 2002 ") && lines[0].contains("posix_acl_access"), "{shown}");
    assert_eq!(lines, [lines[0]; 3]);
}

#[test]
fn a_file_whose_owner_cannot_be_kept_is_refused() {
    let lab = lab();
    lab.write("shared/t.csv", "id\n7\n");
    as_root(&lab, "os.chown('shared/t.csv', 1001, -1)");
    set_mode(&lab, "shared", 0o777);
    let replace = ["copy", "in.csv", "shared/t.csv", "--type", "replace"];
    cli_as(&lab, NOBODY, &replace)
        .failed(1, &["belongs to user 1001", "give it to the user that runs rowferry"]);
    assert_eq!((lab.read("shared/t.csv"), lab.files_in("shared").len()), ("id\n7\n".into(), 1));

    as_root(&lab, &format!("os.chown('shared/t.csv', {NOBODY}, {NOBODY})"));
    cli_as(&lab, NOBODY, &replace).succeeded();
    assert_eq!(lab.read("shared/t.csv"), "id\n1\n");
}

#[test]
fn a_folder_target_needs_no_right_to_write_its_parent() {
    let lab = lab();
    std::fs::create_dir(lab.path("out")).unwrap();
    as_root(&lab, &format!("os.chown('out', {NOBODY}, -1)"));
    cli_as(&lab, NOBODY, &["copy", "in.csv", "out/", "--to-option", "format=csv"]).succeeded();
    // The test's own user must be able to remove the folder.
    as_root(&lab, &format!("for folder in 'out', 'out/_manifests': os.chown(folder, {}, -1)", own_user()));
    lab.cli(&["copy", "out/", "back.csv"]).succeeded();
    assert_eq!(lab.read("back.csv"), "id\n1\n");
}

#[test]
fn a_target_may_lie_on_another_file_system_than_its_connections_folder() {
    let lab = lab();
    let mounted = tempfile::tempdir_in("/dev/shm").unwrap();
    assert_ne!(mounted.path().metadata().unwrap().dev(), std::fs::metadata("/dev").unwrap().dev());
    let folder = mounted.path().strip_prefix("/dev").unwrap().display();
    lab.declare("above: { url: /dev, writable: true }");
    lab.write("files/in.csv", "id\n1\n");
    lab.run(&format!(
        "- {{ transfer: read, from: files, files: in.csv }}
- {{ load: parts, to: above, file: {folder}/, format: csv, type: insert }}
- {{ transfer: back, from: above, files: {folder}/, after: [parts] }}
- {{ load: out, to: files, file: back.csv, type: replace }}"
    ))
    .succeeded();
    assert_eq!(lab.read("files/back.csv"), "id\n1\n");
}
