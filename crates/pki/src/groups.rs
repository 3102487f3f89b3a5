//! Several groups in one subject.
//!
//! Kubernetes reads each Organization as a group, and rcgen can write only one attribute of each type. So each group is
//! given a type of its own whose encoding is as long as Organization's, and the types are exchanged in the bytes.

use rcgen::{DnType, PublicKeyData, SignatureAlgorithm};

pub const MOST_GROUPS: u8 = 16;
/// 2.5.4.110 and up are unassigned.
const FIRST_STAND_IN: u8 = 110;
const ORGANIZATION: u8 = 10;

pub fn stand_in(index: u8) -> DnType {
    DnType::CustomDnType(vec![2, 5, 4, u64::from(FIRST_STAND_IN + index)])
}

pub fn with_organizations(der: &[u8]) -> Vec<u8> {
    let mut der = der.to_vec();
    for at in 0..der.len() {
        // The type, and then the start of a UTF8String.
        if let [6, 3, 0x55, 4, kind, 0x0c, ..] = &mut der[at..]
            && (FIRST_STAND_IN..FIRST_STAND_IN + MOST_GROUPS).contains(kind)
        {
            *kind = ORGANIZATION;
        }
    }
    der
}

/// Signs the certificate as it will be after [`with_organizations`].
pub struct Signer(pub rcgen::KeyPair);

impl rcgen::SigningKey for Signer {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        self.0.sign(&with_organizations(message))
    }
}

impl PublicKeyData for Signer {
    fn der_bytes(&self) -> &[u8] {
        self.0.der_bytes()
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        self.0.algorithm()
    }
}
