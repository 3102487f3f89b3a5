//! A key, and during a rotation the one before or after it. It is stored in one Secret, so each stage begins at once.
//!
//! | Stage       | Signs | Trusted | Ends when                                             |
//! |-------------|-------|---------|-------------------------------------------------------|
//! | `Trusting`  | old   | both    | all pods and nodes trust the new key                  |
//! | `Switching` | new   | both    | all pods use the new key                              |
//! | `Moving`    | new   | both    | nothing that the old key signed or encrypted is left  |
//! | `Dropping`  | new   | new     | no pod or node trusts the old key                     |

use berth_pki::KeyPair;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stage {
    Trusting,
    Switching,
    Moving,
    Dropping,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Progress {
    pub stage: Option<Stage>,
    /// The last value of the annotation that was acted on.
    pub request: Option<String>,
    /// When `Moving` last began.
    pub moved_at: Option<Timestamp>,
    /// The CA's certificate as signed by the CA before it, for clients that have never heard of the new one.
    pub bridge: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Ring {
    pub current: KeyPair,
    pub other: Option<KeyPair>,
    pub progress: Progress,
}

impl Ring {
    pub fn trusted(&self) -> impl Iterator<Item = &KeyPair> {
        [&self.current].into_iter().chain(&self.other)
    }

    pub fn is_idle(&self) -> bool {
        self.progress.stage.is_none()
    }

    /// The key that a rotation is on its way to.
    pub(super) fn incoming(&self) -> Option<&KeyPair> {
        if self.progress.stage? == Stage::Trusting { self.other.as_ref() } else { Some(&self.current) }
    }

    /// Makes way for another rotation, with the key that signs now.
    pub(super) fn abandon(&mut self) {
        (self.other, self.progress.stage) = (None, None);
    }

    /// Only for a ring that is idle.
    pub(super) fn begin(&mut self, next: KeyPair) {
        (self.other, self.progress.stage) = (Some(next), Some(Stage::Trusting));
    }

    pub(super) fn advance(&mut self, now: Timestamp) {
        self.progress.stage = match self.progress.stage {
            Some(Stage::Trusting) => {
                if let Some(next) = &mut self.other {
                    std::mem::swap(&mut self.current, next);
                }
                Some(Stage::Switching)
            }
            Some(Stage::Switching) => {
                self.progress.moved_at = Some(now);
                Some(Stage::Moving)
            }
            Some(Stage::Moving) => {
                self.other = None;
                Some(Stage::Dropping)
            }
            Some(Stage::Dropping) | None => None,
        };
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        /// Pods of two neighbouring stages run side by side during every rollout.
        #[test]
        fn neighbouring_stages_trust_each_other(requests in prop::collection::vec(any::<bool>(), 0..40)) {
            let key = |number: usize| KeyPair { public: number.to_string(), private: String::new() };
            let mut ring = Ring { current: key(99), other: None, progress: Progress::default() };
            for (number, requested) in requests.into_iter().chain([false; 4]).enumerate() {
                let before = ring.clone();
                if requested && ring.is_idle() { ring.begin(key(number)) } else { ring.advance(Timestamp::UNIX_EPOCH) }
                prop_assert!(before.trusted().any(|it| *it == ring.current) && ring.trusted().any(|it| *it == before.current));
            }
            prop_assert!(ring.is_idle() && ring.other.is_none());
        }
    }
}
