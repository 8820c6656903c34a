//! Gives an idle process's memory back to the system. This is the only crate with `unsafe` code.
//!
//! Nothing here changes a byte that the program can read, and nothing fails: what cannot be given back stays.

#![cfg_attr(not(target_os = "linux"), allow(dead_code))]

use procfs_core::FromRead;
use procfs_core::process::{MMPermissions, MemoryMap, MemoryMaps};

/// Takes some milliseconds, and so does the next piece of work, which needs the pages again.
pub fn shrink() {
    // glibc keeps what threads have freed, however long they rest.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it takes the allocator's own locks, and touches only free chunks.
    unsafe {
        libc::malloc_trim(0);
    }
    #[cfg(target_os = "linux")]
    unmap_code();
}

/// The mapping that this function runs from, and so one that lasts as long as the process.
fn own_code() -> Option<MemoryMap> {
    let here = own_code as *const () as u64;
    let maps = MemoryMaps::from_file("/proc/self/smaps").ok()?;
    maps.into_iter().find(|map| (map.address.0..map.address.1).contains(&here))
}

/// False if a debugger has patched the pages, or a packer has made them.
fn is_copy_of_file(map: &MemoryMap) -> bool {
    let has_none = |field: &str| map.extension.map.get(field) == Some(&0);
    map.inode != 0 && !map.perms.contains(MMPermissions::WRITE) && has_none("Anonymous") && has_none("Swap")
}

/// Linux maps 64 KiB around each function that has ever run. The pages stay in its cache, until it needs the room.
fn unmap_code() {
    if let Some(MemoryMap { address: (start, end), .. }) = own_code().filter(is_copy_of_file)
        && let Ok(length) = usize::try_from(end - start)
    {
        // SAFETY: the mapping stays, and its pages are the file's, from which they come back unchanged.
        unsafe { libc::madvise(start as *mut libc::c_void, length, libc::MADV_DONTNEED) };
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn data_and_code_are_the_same_after_shrinking() {
        let numbers = || (0..20_000).map(|number| format!("{number:0100}"));
        let mut kept: Vec<String> = numbers().collect();
        kept.retain(|text| text.ends_with("00"));
        shrink();
        assert_eq!(kept, numbers().step_by(100).collect::<Vec<_>>());
    }

    #[test]
    fn only_a_files_unchanged_pages_are_unmapped() {
        let changed = |change: fn(&mut MemoryMap)| {
            let mut map = own_code().unwrap();
            change(&mut map);
            is_copy_of_file(&map)
        };
        assert!(changed(|_| ()));
        assert!(!changed(|map| map.inode = 0));
        assert!(!changed(|map| map.perms |= MMPermissions::WRITE));
        assert!(!changed(|map| map.extension.map.extend([("Anonymous".into(), 4096)])));
        assert!(!changed(|map| map.extension.map.extend([("Swap".into(), 4096)])));
        assert!(!changed(|map| map.extension.map.clear()));
    }
}
