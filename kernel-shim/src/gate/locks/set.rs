//! One holder's locks, by the kernel's rules (`fs/locks.c`).

use byway_os::lock::{Lock, LockKind, Target};

/// No two of them overlap, and no two of one kind touch.
#[derive(Debug, Default)]
pub struct LockSet(pub Vec<Lock>);

fn overlap(one: &Target, other: &Target) -> bool {
    match (one, other) {
        (Target::File, Target::File) => true,
        (Target::Bytes(one), Target::Bytes(other)) => {
            one.start < other.end && other.start < one.end
        }
        _ => false,
    }
}

impl LockSet {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn is_shared(&self) -> bool {
        self.0.iter().all(|lock| lock.kind == LockKind::Shared)
    }

    /// The lowest of them that keeps another holder from `wanted`.
    pub fn conflict(&self, wanted: &Lock) -> Option<&Lock> {
        let conflicts = self.0.iter().filter(|held| {
            overlap(&held.target, &wanted.target)
                && (held.kind, wanted.kind) != (LockKind::Shared, LockKind::Shared)
        });
        conflicts.min_by_key(|lock| if let Target::Bytes(it) = &lock.target { it.start } else { 0 })
    }

    pub fn remove(&mut self, target: &Target) {
        let cut: Vec<_> = self.0.extract_if(.., |held| overlap(&held.target, target)).collect();
        for Lock { target: held, kind } in cut {
            if let (Target::Bytes(held), Target::Bytes(gone)) = (held, target) {
                let rest = [held.start..gone.start, gone.end..held.end];
                let rest = rest.into_iter().filter(|range| !range.is_empty());
                self.0.extend(rest.map(|range| Lock { target: Target::Bytes(range), kind }));
            }
        }
    }

    pub fn insert(&mut self, mut lock: Lock) {
        self.remove(&lock.target);
        if let Target::Bytes(new) = &mut lock.target {
            self.0.retain(|held| match &held.target {
                Target::Bytes(old)
                    if held.kind == lock.kind && (old.end == new.start || old.start == new.end) =>
                {
                    *new = old.start.min(new.start)..old.end.max(new.end);
                    false
                }
                _ => true,
            });
        }
        self.0.push(lock);
    }
}
