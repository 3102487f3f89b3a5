//! What other resources need of a tenant in order to work in it.

use super::address::Address;
use super::authorities::Signer;

/// A tenant has it once it has its CA and an address.
pub struct ApiAccess {
    pub address: Address,
    pub signer: Signer,
}
