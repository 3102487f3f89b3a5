//! Which worker gets which volume of a backup. Volumes that shared a worker stay together, since a pod may use several.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use berth_api::backup_job::{Manifest, VolumeTarget};
use berth_api::volume::{Location, SavedVolume, VolumeChoice};

/// Of a claim, for the workloads that go on writing to it meanwhile.
pub(super) const SPARE_BYTES: u64 = 64 << 20;

#[derive(Default)]
pub struct Placement {
    /// The new directories, by the volumes' names.
    pub filled: BTreeMap<String, Location>,
    /// Where the tenant has a volume's data now.
    pub present: BTreeMap<String, Location>,
    /// What has become of the backup's workers.
    workers: BTreeMap<String, String>,
}

impl Placement {
    /// `free` has the bytes on each worker that answers.
    pub fn decide(
        manifest: &Manifest,
        target: &VolumeTarget,
        present: BTreeMap<String, Location>,
        mut free: BTreeMap<String, u64>,
    ) -> Result<Self> {
        let saved = || manifest.volumes.iter().flatten();
        let is_filled = |volume: &&SavedVolume| match target.choice {
            VolumeChoice::Replace => true,
            VolumeChoice::KeepIntact => !present.contains_key(&volume.name),
            VolumeChoice::Skip => false,
        };
        let kept = saved().filter(|it| !is_filled(it)).map(|it| (&it.worker, &it.name));
        let kept = kept.chain(manifest.left_out.iter().filter_map(|it| Some((it.worker.as_ref()?, &it.name))));
        let (mut workers, mut tied) = (BTreeMap::new(), BTreeMap::new());
        for (worker, volume) in kept {
            workers.insert(worker.clone(), manifest.worker_name(worker, &target.tenant));
            tied.extend(present.get(volume).map(|place| (worker, &place.worker)));
        }
        workers.extend(tied.iter().map(|(old, new)| ((*old).clone(), (*new).clone())));

        let mut groups = BTreeMap::<_, Vec<_>>::new();
        saved().filter(is_filled).for_each(|volume| groups.entry(&volume.worker).or_default().push(volume));
        let size = |group: &[&SavedVolume]| group.iter().fold(0_u64, |sum, it| sum.saturating_add(it.bytes));
        let mut groups = Vec::from_iter(groups);
        groups.sort_by_key(|(_, group)| Reverse(size(group)));
        let mut filled = BTreeMap::new();
        for (old, group) in groups {
            let (bytes, same) = (size(&group), manifest.worker_name(old, &target.tenant));
            let now = group.iter().find_map(|it| present.get(&it.name)).map(|place| &place.worker);
            if let Some(absent) = tied.get(old).filter(|worker| !free.contains_key(**worker)) {
                bail!(
                    "the volumes that {old} had must join one that is not restored, on {absent}, which does not run: \
                     bring that worker back, or delete the claims whose volumes are on it"
                );
            }
            let fitting = free.iter_mut().filter(|(name, room)| {
                tied.get(old).is_none_or(|tied| tied == name) && **room >= bytes.saturating_add(SPARE_BYTES)
            });
            let best = fitting
                .max_by_key(|(name, room)| (Some(*name) == now, **name == same, share_a_pool(name, &same), **room));
            let (worker, room) = best.with_context(|| no_room(old, bytes))?;
            *room -= bytes;
            let place = |name| Location { worker: worker.clone(), directory: format!("{name}.{}", target.suffix) };
            filled.extend(group.iter().map(|volume| (volume.name.clone(), place(&volume.name))));
            workers.insert(old.clone(), worker.clone());
        }
        Ok(Self { filled, present, workers })
    }

    /// `old` is where the backup's PersistentVolume says that it is.
    pub fn location(&self, volume: &str, old: &Location) -> Location {
        self.filled.get(volume).or(self.present.get(volume)).cloned().unwrap_or_else(|| Location {
            worker: self.workers.get(&old.worker).unwrap_or(&old.worker).clone(),
            directory: old.directory.clone(),
        })
    }
}

pub(super) fn share_a_pool(worker: &str, other: &str) -> bool {
    worker.rsplit_once('-').map(|(pool, _)| pool) == other.rsplit_once('-').map(|(pool, _)| pool)
}

fn no_room(old: &str, bytes: u64) -> String {
    format!(
        "no worker has room for the {} MiB of volumes that {old} had. Add a virtual worker, raise its pool's \
         virtual.volumes.size, or restore only the objects",
        bytes.div_ceil(1 << 20),
    )
}

#[cfg(test)]
mod tests {
    use berth_api::volume::LeftOut;

    use super::*;

    const GIB: u64 = 1 << 30;

    /// `a` and `b` were on the first worker, and `c` on the second, with `cache`, which is left out.
    fn place(
        tenant: &str,
        choice: VolumeChoice,
        present: &[(&str, &str)],
        free: &[(&str, u64)],
    ) -> Result<Vec<String>> {
        let old = [("a", "demo-worker-0"), ("b", "demo-worker-0"), ("c", "demo-worker-1"), ("cache", "demo-worker-1")];
        let saved = |(name, worker): &(&str, &str)| SavedVolume {
            name: (*name).into(),
            worker: (*worker).into(),
            bytes: GIB,
            ..SavedVolume::default()
        };
        let manifest = Manifest {
            name: "demo".into(),
            pools: [("demo".into(), serde_json::Value::Null)].into(),
            volumes: Some(old[..3].iter().map(saved).collect()),
            left_out: vec![LeftOut { name: "cache".into(), worker: Some(old[3].1.into()), ..LeftOut::default() }],
            ..Manifest::default()
        };
        let at = |worker: &str, directory: String| Location { worker: worker.into(), directory };
        let present =
            present.iter().map(|(name, worker)| ((*name).into(), at(worker, format!("{name}.now")))).collect();
        let free = free.iter().map(|(name, room)| ((*name).into(), room * GIB + SPARE_BYTES)).collect();
        let target = VolumeTarget { choice, tenant: tenant.into(), suffix: "new".into(), ..VolumeTarget::default() };
        let placement = Placement::decide(&manifest, &target, present, free)?;
        let places = old.map(|(name, worker)| placement.location(name, &at(worker, name.into())));
        Ok(places.map(|place| format!("{} {}", place.worker, place.directory)).into())
    }

    #[test]
    fn volumes_go_to_the_worker_that_stands_for_their_own_or_together_to_another() {
        let free = [("copy-worker-0", 2), ("copy-worker-1", 9)];
        let same = ["copy-worker-0 a.new", "copy-worker-0 b.new", "copy-worker-1 c.new", "copy-worker-1 cache"];
        assert_eq!(place("copy", VolumeChoice::Replace, &[], &free).unwrap(), same);
        let free = [("demo-worker-0", 1), ("big-worker-0", 2)];
        let moved = ["big-worker-0 a.new", "big-worker-0 b.new", "demo-worker-0 c.new", "demo-worker-0 cache"];
        assert_eq!(place("demo", VolumeChoice::Replace, &[], &free).unwrap(), moved);
    }

    #[test]
    fn data_that_is_not_replaced_stays_where_it_is_now_and_keeps_its_neighbours() {
        let (present, free) = ([("a", "x-worker-0"), ("cache", "y-worker-0")], [("x-worker-0", 5), ("y-worker-0", 1)]);
        let kept = ["x-worker-0 a.now", "x-worker-0 b.new", "y-worker-0 c.new", "y-worker-0 cache.now"];
        assert_eq!(place("demo", VolumeChoice::KeepIntact, &present, &free).unwrap(), kept);
        let skipped = ["x-worker-0 a.now", "x-worker-0 b", "y-worker-0 c", "y-worker-0 cache.now"];
        assert_eq!(place("demo", VolumeChoice::Skip, &present, &[]).unwrap(), skipped);
    }

    #[test]
    fn a_neighbour_on_a_worker_that_is_gone_is_named_as_the_cause() {
        let refusal = place("demo", VolumeChoice::Replace, &[("cache", "gone-0")], &[("new-0", 9)]).unwrap_err();
        assert!(refusal.to_string().contains("one that is not restored, on gone-0"), "{refusal}");
    }

    #[test]
    fn a_backup_that_is_larger_than_the_room_is_refused() {
        let refusal = place("demo", VolumeChoice::Replace, &[], &[("demo-worker-0", 2)]).unwrap_err().to_string();
        assert!(
            refusal.starts_with("no worker has room for the 1024 MiB of volumes that demo-worker-1 had"),
            "{refusal}"
        );
    }
}
