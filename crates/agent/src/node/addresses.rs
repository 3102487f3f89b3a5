//! Sets of addresses of both families, as ranges.

use std::net::IpAddr;

use ipnet::IpNet;

use super::nftables::{Family, after};

/// Each from its first to its last address. They rise, and do not touch.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Ranges(Vec<(IpAddr, IpAddr)>);

impl Ranges {
    pub fn of_addresses(addresses: impl Iterator<Item = IpAddr>) -> Self {
        addresses.map(|address| (address, address)).collect()
    }

    pub fn of_block(block: IpNet, except: &[IpNet]) -> Self {
        let mut left = vec![block.trunc()];
        for hole in except {
            // Halves each part until it is inside the hole or outside.
            while let Some(index) = left.iter().position(|part| part.contains(hole) && !hole.contains(part)) {
                let part = left.swap_remove(index);
                left.extend(part.subnets(part.prefix_len() + 1).into_iter().flatten());
            }
            left.retain(|part| !hole.contains(part));
        }
        left.iter().map(|part| (part.network(), part.broadcast())).collect()
    }

    pub fn as_slice(&self) -> &[(IpAddr, IpAddr)] {
        &self.0
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        self.0.get(self.0.partition_point(|(_, last)| *last < address)).is_some_and(|(first, _)| *first <= address)
    }

    pub fn has(&self, family: Family) -> bool {
        self.0.iter().any(|(first, _)| Family::of(*first) == family)
    }
}

impl FromIterator<(IpAddr, IpAddr)> for Ranges {
    fn from_iter<T: IntoIterator<Item = (IpAddr, IpAddr)>>(ranges: T) -> Self {
        let (mut sorted, mut merged) = (Vec::from_iter(ranges), Vec::<(IpAddr, IpAddr)>::new());
        sorted.sort_unstable();
        for (first, last) in sorted {
            match merged.last_mut() {
                Some((_, end)) if first <= *end || after(*end) == Some(first) => *end = last.max(*end),
                _ => merged.push((first, last)),
            }
        }
        Self(merged)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn block() -> impl Strategy<Value = IpNet> {
        (any::<u8>(), 24..=32_u8).prop_map(|(last, length)| IpNet::new([255, 255, 255, last].into(), length).unwrap())
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_block_has_its_addresses_but_for_the_exceptions(block in block(), except in vec(block(), 0..4)) {
            let ranges = Ranges::of_block(block, &except);
            for address in (0..=255).map(|last| IpAddr::from([255, 255, 255, last])) {
                let expected = block.contains(&address) && !except.iter().any(|hole| hole.contains(&address));
                prop_assert_eq!(ranges.contains(address), expected, "{}", address);
            }
            prop_assert!(ranges.0.windows(2).all(|pair| after(pair[0].1).unwrap() < pair[1].0));
        }
    }
}
