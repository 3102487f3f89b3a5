//! Backups, and the backup job that makes and loads them and moves data between stores.
//!
//! ```text
//! workers, then store ─► archive ─► age ─► bucket, or the command line
//! workers ◄─────────────────┬─ archive ◄─ the command line or a Restore's pod, which has checked and decrypted the file
//! store ◄─ sync ◄─ convert ◄┘
//! store ◄─ sync ◄─ copy ◄─ store, or lines to that of another cluster
//! ```

pub mod archive;
pub mod backup_job;
pub mod bucket;
mod bucket_client;
mod convert;
mod copy;
mod entries;
pub mod file_stream;
pub mod keys;
pub mod lines;
mod load;
mod protobuf;
mod revision;
mod save;
pub mod source;
pub mod summary;
mod sync;
mod volumes;
