//! Gives back to the kernel what a burst of rounds has freed. glibc does so only for the very end of its heap.

use std::time::Duration;

const INTERVAL: Duration = Duration::from_secs(10);

#[allow(unsafe_code, reason = "the standard library has no way to trim the heap")]
pub async fn keep_trim() {
    loop {
        tokio::time::sleep(INTERVAL).await;
        // SAFETY: it takes the allocator's own locks, and touches only what is free.
        unsafe { nix::libc::malloc_trim(0) };
    }
}
