//! Counts connections by server name, so that one tenant's cannot use up the gateway's descriptors.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) struct Quota {
    most: usize,
    /// Holds no zeroes.
    taken: Mutex<HashMap<String, usize>>,
}

/// Given back when dropped.
pub(crate) struct Share<'a>(&'a Quota, String);

impl Quota {
    pub fn new(most: usize) -> Self {
        Self { most, taken: Mutex::default() }
    }

    pub fn take(&self, name: &str) -> Option<Share<'_>> {
        let mut taken = self.taken();
        let count = taken.get(name).map_or(1, |count| count + 1);
        (count <= self.most).then(|| {
            taken.insert(name.to_owned(), count);
            Share(self, name.to_owned())
        })
    }

    fn taken(&self) -> MutexGuard<'_, HashMap<String, usize>> {
        self.taken.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        let mut taken = self.0.taken();
        match taken.get_mut(&self.1) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(taken.remove(&self.1)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_forgotten_with_its_last_connection() {
        let quota = Quota::new(2);
        let shares = ["a", "a", "a", "b"].map(|name| quota.take(name));
        assert_eq!(shares.each_ref().map(Option::is_some), [true, true, false, true]);
        drop(shares);
        assert!(quota.taken().is_empty());
    }
}
