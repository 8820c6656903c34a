//! Where files lie: folders, shares and buckets, as sources and as targets.

mod access;
mod cursor;
mod layouts;
mod objects;
mod shares;
mod transient;

use std::path::Path;

use crate::lab::{Lab, eventually};

impl Lab {
    /// Waits until a service that loads or removes a single file has opened its folder, in order to lock it.
    fn await_waiting_for_lock(&self, service: &str, folder: &Path) {
        const O_PATH: u32 = 0o10_000_000;
        let folder = folder.canonicalize().unwrap();
        let process = format!("/proc/{}", self.pid(service));
        let opening = |entry: std::fs::DirEntry| {
            let info =
                std::fs::read_to_string(format!("{process}/fdinfo/{}", entry.file_name().display())).ok()?;
            let flags =
                u32::from_str_radix(info.split_once("flags:")?.1.split_whitespace().next()?, 8).ok()?;
            (entry.path().read_link().ok()? == folder && flags & O_PATH == 0).then_some(())
        };
        eventually("a wait for the folder's lock", || {
            std::fs::read_dir(format!("{process}/fd")).unwrap().flatten().find_map(opening)
        });
    }
}
