//! Runs the target that a variable names, under libFuzzer.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| berth_fuzz::feed_chosen(bytes));
