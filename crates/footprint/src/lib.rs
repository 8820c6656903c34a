//! How much free memory a process keeps: a little while it works, and none when it is idle.
//!
//! Nothing here changes a byte that the program can read, and nothing fails: what cannot be given back stays.

#![allow(unsafe_code, reason = "it calls libc")]
#![cfg_attr(not(target_os = "linux"), allow(dead_code))]

use procfs_core::FromRead;
use procfs_core::process::{MMPermissions, MemoryMap, MemoryMaps};

/// Has all threads share one heap, unless the environment says otherwise. glibc gives back the end of no other.
/// It holds for the threads that start afterwards.
pub fn use_one_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    if std::env::var_os("MALLOC_ARENA_MAX").is_none() {
        // SAFETY: it sets a number under the allocator's own lock.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    }
}

/// Has each heap keep room for a few batches. glibc would give their pages back at once, and fault them in again.
pub fn keep_room() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    for (setting, bytes) in [(libc::M_MMAP_THRESHOLD, 8 << 20), (libc::M_TRIM_THRESHOLD, 16 << 20)] {
        // SAFETY: it sets a number under the allocator's own lock.
        unsafe { libc::mallopt(setting, bytes) };
    }
}

/// Takes some milliseconds, and so does the next piece of work, which needs the pages again.
pub fn shrink() {
    // glibc keeps what threads have freed, however long they rest.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it takes the allocator's own locks, and touches only free chunks.
    unsafe {
        libc::malloc_trim(0);
    }
    #[cfg(target_os = "linux")]
    if let Some(code) = own_code() {
        // SAFETY: the code's mapping is never removed.
        unsafe { unmap(&code) };
    }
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
///
/// # Safety
/// `map` is one of this process's mappings, and no other takes its place during the call.
#[cfg(target_os = "linux")]
unsafe fn unmap(map: &MemoryMap) -> bool {
    let (start, end) = map.address;
    let length = usize::try_from(end - start).ok().filter(|_| is_copy_of_file(map));
    // SAFETY: the pages are the file's, from which they come back unchanged.
    length.is_some_and(|length| unsafe { libc::madvise(start as *mut _, length, libc::MADV_DONTNEED) } == 0)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn only_a_files_unchanged_pages_are_unmapped() {
        let is_unmapped = |change: fn(&mut MemoryMap)| {
            let mut code = own_code().unwrap();
            change(&mut code);
            // SAFETY: its addresses are still those of the code.
            unsafe { unmap(&code) }
        };
        assert!(is_unmapped(|_| ()));
        assert!(!is_unmapped(|map| map.inode = 0));
        assert!(!is_unmapped(|map| map.perms |= MMPermissions::WRITE));
        assert!(!is_unmapped(|map| map.extension.map.extend([("Anonymous".into(), 4096)])));
        assert!(!is_unmapped(|map| map.extension.map.extend([("Swap".into(), 4096)])));
        assert!(!is_unmapped(|map| map.extension.map.clear()));
    }
}
