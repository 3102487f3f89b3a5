//! Unmaps the pages of code that the agent has run once, in starting or in a task, and has no use for while it idles.
//!
//! The executable holds all of Berth, and the kernel maps many neighbours of each page that is touched.

use std::ffi::c_void;
use std::ops::Range;

use nix::libc::{MADV_DONTNEED, madvise};

#[allow(unsafe_code, reason = "the standard library has no way to advise the kernel on memory")]
pub fn shed() {
    for range in unchanged_files(&std::fs::read_to_string("/proc/self/smaps").unwrap_or_default()) {
        // SAFETY: these pages are read-only and hold just what their file does, from which a later touch maps them again.
        unsafe { madvise(range.start as *mut c_void, range.len(), MADV_DONTNEED) };
    }
}

/// Of the agent's own files, which are never unmapped. The loader changes some pages before it makes them read-only.
/// Those count as anonymous, and must stay.
fn unchanged_files(mappings: &str) -> Vec<Range<usize>> {
    let (mut ranges, mut candidate) = (Vec::new(), None);
    let address = |digits| usize::from_str_radix(digits, 16).ok();
    for line in mappings.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [range, "r--p" | "r-xp", _, _, _, path, ..] if path.contains("/berth/") => {
                candidate = range.split_once('-').and_then(|(start, end)| Some(address(start)?..address(end)?));
            }
            ["Anonymous:" | "Swap:", size, _] if size != "0" => candidate = None,
            ["VmFlags:", ..] => ranges.extend(candidate.take()),
            _ => {}
        }
    }
    ranges
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_pages_that_their_file_can_give_again_are_shed() {
        let mapping = |head, own, swapped| format!("{head}\nAnonymous: {own} kB\nSwap: {swapped} kB\nVmFlags: rd\n");
        let mappings = [
            mapping("10-20 r-xp 0 0:1 2 /berth/berth", 0, 0),
            mapping("20-30 r--p 0 0:1 2 /berth/berth", 4, 0),
            mapping("30-40 r--p 0 0:1 2 /berth/berth", 0, 4),
            mapping("40-50 rw-p 0 0:1 2 /berth/berth", 0, 0),
            mapping("50-60 r-xp 0 0:0 0 [vdso]", 0, 0),
        ];
        assert_eq!(unchanged_files(&mappings.concat()), vec![Range { start: 0x10, end: 0x20 }]);
    }
}
