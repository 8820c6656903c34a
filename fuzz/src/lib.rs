//! The allocator of every target. Without a sanitizer libFuzzer does not see allocations, and one from an unchecked
//! length would pass for as long as nothing touches its pages.

use std::alloc::{GlobalAlloc, Layout, System};

/// Inputs have a few KiB. This is what Arrow's reader sets aside before it checks a length.
const LARGEST: usize = 64 << 20;

struct Bounded;

#[global_allocator]
static ALLOCATOR: Bounded = Bounded;

// SAFETY: every block comes from the system's allocator and goes back to it with the same layout.
unsafe impl GlobalAlloc for Bounded {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() > LARGEST { std::ptr::null_mut() } else { unsafe { System.alloc(layout) } }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        unsafe { System.dealloc(block, layout) }
    }
}
